"""What the kernel says of this node's addresses and TCP sockets."""

import os
import socket
import struct
from collections.abc import Collection, Iterator
from typing import NamedTuple

from mulligan.criu.errors import os_errors
from mulligan.protocol.routes import Endpoint, Route, host_of

_NETLINK_SOCK_DIAG = 4
_ERROR, _DONE, _SOCK_DIAG_BY_FAMILY, _SOCK_DESTROY, _RTM_GETADDR = 2, 3, 20, 21, 22
_REQUEST, _ACKNOWLEDGE, _DUMP = 0x1, 0x4, 0x300
_IFA_ADDRESS, _IFA_LOCAL = 1, 2
_HEADER = struct.Struct("=IHH8x")
_ATTRIBUTE = struct.Struct("=HH")
_ADDRESS_MESSAGE_SIZE = 8
_SOCKET_REQUEST = struct.Struct("=BB2xI48s")
_SOCKET_MESSAGE = struct.Struct("=BB2x48s16xI")


class Listed(NamedTuple):
    route: Route
    state: int
    held: bool
    """Whether a process has it open. If not, it has been closed or is not yet accepted."""
    family: int
    identity: bytes
    """Includes the kernel's cookie, so it is never reused for another socket."""


def local_addresses() -> set[str]:
    """Those of this node's interfaces, loopback included."""
    found = set()
    with os_errors():
        for message in _ask(socket.NETLINK_ROUTE, _RTM_GETADDR, _DUMP, bytes(_ADDRESS_MESSAGE_SIZE)):
            if message[0] in (socket.AF_INET, socket.AF_INET6):
                attributes = dict(_parts(message[_ADDRESS_MESSAGE_SIZE:], _ATTRIBUTE))
                # On a point-to-point link, the second is the other end's.
                found.add(host_of(attributes.get(_IFA_LOCAL) or attributes[_IFA_ADDRESS]))
    return found


def tcp_sockets(states: Collection[int]) -> Iterator[Listed]:
    mask = sum(1 << state for state in set(states))
    for asked in (socket.AF_INET, socket.AF_INET6):
        request = _SOCKET_REQUEST.pack(asked, socket.IPPROTO_TCP, mask, b"")
        for message in _ask(_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP, request):
            family, state, identity, inode = _SOCKET_MESSAGE.unpack_from(message)
            source_port, port, source, destination = struct.unpack_from("!HH16s16s", identity)
            size = 4 if family == socket.AF_INET else 16
            route = Route(
                Endpoint(host_of(source[:size]), source_port), Endpoint(host_of(destination[:size]), port)
            )
            yield Listed(route, state, bool(inode), family, identity)


def destroy(listed: Listed) -> None:
    """Its peer may be sent a reset. The kernel needs CONFIG_INET_DIAG_DESTROY."""
    request = _SOCKET_REQUEST.pack(listed.family, socket.IPPROTO_TCP, 0, listed.identity)
    _ask(_NETLINK_SOCK_DIAG, _SOCK_DESTROY, _ACKNOWLEDGE, request)


def _ask(protocol: int, kind: int, flags: int, request: bytes) -> list[bytes]:
    messages: list[bytes] = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(request), kind, _REQUEST | flags) + request)
        while True:
            for answer, message in _parts(kernel.recv(1 << 16), _HEADER):
                if answer not in (_ERROR, _DONE):
                    messages.append(message)
                elif error := -struct.unpack_from("=i", message)[0]:
                    raise OSError(error, os.strerror(error))
                else:
                    return messages


def _parts(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Messages and attributes both begin with their length and their kind."""
    position = 0
    while position < len(data):
        size, kind, *_ = header.unpack_from(data, position)
        yield kind, data[position + header.size : position + size]
        position += (size + 3) & ~3
