"""The names of TCP connections, on which both of their ends agree."""

import ipaddress
import socket
from dataclasses import dataclass
from pathlib import Path

from mulligan.protocol.wire import Message

_MAPPED = bytes(10) + b"\xff\xff"


@dataclass(frozen=True, order=True)
class Endpoint:
    host: str
    port: int

    @property
    def address(self) -> tuple[str, int]:
        """As a socket takes it."""
        return self.host, self.port

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, order=True)
class Route:
    """As the socket at its source sees it."""

    source: Endpoint
    destination: Endpoint

    def reverse(self) -> "Route":
        return Route(self.destination, self.source)

    def __str__(self) -> str:
        return f"from {self.source} to {self.destination}"


class Survey(Message, tag=190):
    routes: tuple[Route, ...]
    """The connections whose other end is not in the tree, though it may be on this host."""
    unsettled: tuple[Route, ...]
    """Those of them that have bytes on their way out, are being opened, or wait to be accepted."""
    listeners: tuple[Endpoint, ...]
    """The host of a wildcard is empty."""


def host_of(address: bytes) -> str:
    """The two ends of one connection may be of different families, so IPv4 within IPv6 is unwrapped."""
    return str(ipaddress.ip_address(address.removeprefix(_MAPPED)))


def packed(host: str, family: int) -> bytes:
    """The reverse of `host_of`, for a socket of that family."""
    address = ipaddress.ip_address(host).packed
    return _MAPPED + address if family == socket.AF_INET6 and len(address) == 4 else address


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


@dataclass(frozen=True)
class Part:
    """One node's share of a checkpoint of several. Checkpoints store it under these names."""

    seat: int
    """The rank of the node that started these processes."""
    nodes: int
    token: str
    """The same in all parts of one checkpoint, and in no other."""
    door: Path
    """The job folder that the processes know."""
    addresses: tuple[str, ...]
    """Of every host that they have run on."""
    routes: tuple[Route, ...]
    """Their connections to the other parts."""
    listeners: tuple[Endpoint, ...]
    lost: tuple[int, ...] = ()
    """The node ranks that have no part. Only a checkpoint without processes can do without them."""
