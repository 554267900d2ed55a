"""The side of a link that connects, and keeps connecting."""

import asyncio
import contextlib
import os
import random
import socket
from collections.abc import Callable
from typing import Any

import grpc

from mulligan.errors import MulliganError
from mulligan.network import streams
from mulligan.network.credentials import SERVER_NAME, Credentials
from mulligan.network.session import FRAME_BYTES, Link, decode_reason, encode_reason, parse
from mulligan.network.wire import Codec, Malformed
from mulligan.rpc.link_pb2 import Ending, Frame, Greeting

_RETRY_SECONDS = 0.1, 0.25
_KNOCK_SECONDS = 0.5
_GREETING_SECONDS = 30.0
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


class Dialer:
    """Calls `on_link` at the first connection, and with a new link whenever a session is over."""

    def __init__(
        self,
        credentials: Credentials,
        codec: Codec,
        address: str,
        on_link: Callable[[Link], None],
        background: bool = False,
    ) -> None:
        host, _, port = address.rpartition(":")
        if not (host and port.isascii() and port.isdecimal() and 0 < int(port) < 1 << 16):
            raise MulliganError(f"{address!r} is no address; write it as HOST:PORT")
        self.problem = f"{address} has not answered yet"
        """Why it is not connected, for the user. Empty while it is."""
        self.is_refused = False
        """The last attempt met a closed port."""
        self._credentials, self._codec, self._on_link = credentials, codec, on_link
        self._address, self._host, self._port = address, host.strip("[]"), int(port)
        self._options = [*streams.OPTIONS, *_OPTIONS, *[("grpc.dscp", _LOWER_EFFORT)] * background]
        self._greeting = Greeting(session=os.urandom(16))
        self._ending: Ending | None = None
        self._link: Link | None = None
        self._is_carrying = self._is_closed = False
        self._task = asyncio.get_running_loop().create_task(self._dial())
        _dialling.add(self._task)
        self._task.add_done_callback(_dialling.discard)

    def close(self) -> None:
        """Closes its link too. What was sent still goes out if the loop runs on, as it does for a `flush`."""
        self._is_closed = True
        if self._link is not None:
            self._link.close()
        if not self._is_carrying:
            self._task.cancel()

    async def _dial(self) -> None:
        while not self._is_closed:
            if host := await self._knock():
                target = ("ipv6:" if ":" in host else "ipv4:") + streams.join(host, self._port)
                async with grpc.aio.secure_channel(
                    target, self._credentials.client, self._options
                ) as channel:
                    await self._connect(channel.stream_stream(f"/{streams.SERVICE}/{streams.METHOD}")(), host)
            if not self._is_closed:
                await asyncio.sleep(random.SystemRandom().uniform(*_RETRY_SECONDS))

    async def _knock(self) -> str | None:
        """Finds a live address. gRPC has one time limit for this and for TLS, which can be slow."""
        loop = asyncio.get_running_loop()
        try:
            found = await loop.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            self.problem, self.is_refused = f"the name {self._host} is not known", False
            return None
        is_refused = False
        for family, kind, _, _, address in found:
            try:
                with socket.socket(family, kind) as probe:
                    probe.setblocking(False)
                    await asyncio.wait_for(loop.sock_connect(probe, address), _KNOCK_SECONDS)
            except (OSError, asyncio.TimeoutError) as error:
                is_refused |= isinstance(error, ConnectionRefusedError)
            else:
                self.is_refused = False
                return str(address[0])
        self.is_refused = is_refused
        self.problem = self._address + (" refuses the connection" if is_refused else " does not answer")
        return None

    async def _connect(self, call: "grpc.aio.StreamStreamCall[Any, Any]", host: str) -> None:
        try:
            reply = await asyncio.wait_for(self._greet(call), _GREETING_SECONDS)
        except asyncio.TimeoutError:
            self.problem = f"{self._address} does not answer"
            return
        except (Malformed, *streams.BROKEN):
            details = await call.details() if call.done() else ""
            is_tls = "SSL_ERROR_SSL" in details and "WRONG_VERSION_NUMBER" not in details
            self.problem = self._address + (
                " has another secret, or belongs to another job"
                if is_tls
                else " does not answer as Mulligan would"
            )
            return
        if reply.greeting.session == self._greeting.session:
            await self._carry(call, host, reply.received)
        elif reply.ending.session == self._greeting.session:
            if self._link is None:
                self._greeting = Greeting(session=os.urandom(16))
            else:
                self._link.end(decode_reason(reply.ending.reason))

    async def _greet(self, call: "grpc.aio.StreamStreamCall[Any, Any]") -> Frame:
        self._greeting.attempt += 1
        received = self._link.received if self._link else 0
        with contextlib.suppress(asyncio.InvalidStateError):  # The read tells why.
            await call.write(
                Frame(received=received, greeting=self._greeting, ending=self._ending).SerializeToString()
            )
        data = await call.read()
        if not isinstance(data, bytes):
            raise Malformed("a greeting has had no reply")
        return parse(data)

    async def _carry(
        self, call: "grpc.aio.StreamStreamCall[Any, Any]", host: str, peer_received: int
    ) -> None:
        is_new = self._link is None
        link = self._link = self._link or Link(self._codec)
        link.on_over, link.peer_host = lambda: self._forget(link), host
        self._greeting.resumes = self._is_carrying = True
        self.problem = ""
        stream = streams.Stream(link, call)
        link.attach(stream, peer_received)
        if is_new:
            link.call(self._on_link, link)
        await stream.run()
        self._is_carrying = False
        self.problem = f"the connection to {self._address} has ended"
        if call.done() and await call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            link.end(f"a frame is over {FRAME_BYTES >> 20} MiB")

    def _forget(self, link: Link) -> None:
        self._ending = Ending(session=self._greeting.session, reason=encode_reason(link.close_reason or ""))
        self._link, self._greeting = None, Greeting(session=os.urandom(16))


# The loop keeps no task alive, and a closed dialer may have frames to send after its owner has let go of it.
_dialling: set[asyncio.Task[None]] = set()
