"""The way to one server, for those who dial."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from typing import Any, TypeAlias

import grpc

from mulligan.errors import MulliganError
from mulligan.network import streams
from mulligan.network.credentials import SERVER_NAME, Credentials

ClientCall: TypeAlias = "grpc.aio.StreamStreamCall[Any, Any]"

_KNOCK_SECONDS = 0.5
_LOWER_EFFORT = 1  # RFC 8622
_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.ssl_target_name_override", SERVER_NAME),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    # TCP waits ever longer between tries, so a silent connection is better replaced than waited for.
    # This limits how long the other kernel may take to acknowledge a write, so a busy server keeps its links.
    ("grpc.keepalive_timeout_ms", 1000),
    # A dialer with nothing to write pings. Each costs the server almost as much as a message.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
]


class Unreachable(MulliganError):
    def __init__(self, problem: str, is_refused: bool = False) -> None:
        super().__init__(problem)
        self.is_refused = is_refused


class Route:
    def __init__(self, credentials: Credentials, address: str, background: bool = False) -> None:
        host, _, port = address.rpartition(":")
        if not (host and port.isascii() and port.isdecimal() and 0 < int(port) < 1 << 16):
            raise MulliganError(f"{address!r} is no address; write it as HOST:PORT")
        self.address = address
        self._credentials, self._host, self._port = credentials, host.strip("[]"), int(port)
        self._options = [*streams.OPTIONS, *_OPTIONS, *[("grpc.dscp", _LOWER_EFFORT)] * background]

    @contextlib.asynccontextmanager
    async def call(self, method: str) -> AsyncIterator[tuple[ClientCall, str]]:
        """A stream on a connection of its own, and the host that has answered. Raises Unreachable."""
        host = await self._knock()
        target = ("ipv6:" if ":" in host else "ipv4:") + streams.join(host, self._port)
        async with grpc.aio.secure_channel(target, self._credentials.client, self._options) as channel:
            yield channel.stream_stream(f"/{streams.SERVICE}/{method}")(), host

    async def _knock(self) -> str:
        """Finds a live address. gRPC has one time limit for this and for TLS, which can be slow."""
        loop = asyncio.get_running_loop()
        try:
            found = await loop.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise Unreachable(f"the name {self._host} is not known") from None
        is_refused = False
        for family, kind, _, _, address in found:
            try:
                with socket.socket(family, kind) as probe:
                    probe.setblocking(False)
                    await asyncio.wait_for(loop.sock_connect(probe, address), _KNOCK_SECONDS)
            except (OSError, asyncio.TimeoutError) as error:
                is_refused |= isinstance(error, ConnectionRefusedError)
            else:
                return str(address[0])
        raise Unreachable(
            self.address + (" refuses the connection" if is_refused else " does not answer"), is_refused
        )
