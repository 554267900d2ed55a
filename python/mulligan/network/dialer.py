"""The side of a link that connects, and keeps connecting."""

import asyncio
import contextlib
import os
import random
from collections.abc import Callable

import grpc

from mulligan.network import streams
from mulligan.network.credentials import Credentials
from mulligan.network.relay.forwarder import RelayedCall
from mulligan.network.routes import ClientCall, Route, Unreachable
from mulligan.network.session import FRAME_BYTES, Link, decode_reason, encode_reason, parse
from mulligan.protocol.wire import Codec, Malformed
from mulligan.rpc.link_pb2 import Ending, Frame, Greeting

_RETRY_SECONDS = 0.1, 0.25
_GREETING_SECONDS = 30.0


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
        self.problem = f"{address} has not answered yet"
        """Why it is not connected, for the user. Empty while it is."""
        self.is_refused = False
        """The last attempt at the direct address met a closed port."""
        self._credentials, self._codec, self._on_link = credentials, codec, on_link
        self._background = background
        self._direct = self._wanted = Route(credentials, address, background)
        self._greeting = Greeting(session=os.urandom(16))
        self._ending: Ending | None = None
        self._link: Link | None = None
        self._is_closed = False
        # Each connection is a task. While a session moves, one carries it and the next is being opened.
        self._opening: asyncio.Task[None] | None = None
        self._stream: streams.Stream | None = None
        self._route = self._direct
        """That of `_stream`."""
        self._review()

    @property
    def is_relayed(self) -> bool:
        return self._stream is not None and self._route is not self._direct

    def via(self, address: str | None) -> None:
        """Moves the session to that relay, or back. If the relay fails or the session ends, it is direct."""
        if address is None:
            self._wanted = self._direct
        elif self._wanted is self._direct or self._wanted.address != address:
            self._wanted = Route(self._credentials, address, self._background)
        self._review()

    def close(self) -> None:
        """Closes its link too. What was sent still goes out if the loop runs on, as it does for a `flush`."""
        self._is_closed = True
        if self._link is not None:
            self._link.close()
        if self._opening is not None and self._stream is None:
            self._opening.cancel()

    def _review(self, pause: float = 0.0) -> None:
        route = self._direct if self._link is None else self._wanted
        is_astray = self._link is not None and route is not self._route
        if (self._stream is None or is_astray) and self._opening is None and not self._is_closed:
            self._opening = asyncio.get_running_loop().create_task(self._dial(route, pause))
            _dialling.add(self._opening)
            self._opening.add_done_callback(_dialling.discard)

    async def _dial(self, route: Route, pause: float) -> None:
        is_direct = route is self._direct
        await asyncio.sleep(pause)
        try:
            async with route.call(streams.METHOD if is_direct else streams.RELAY) as (call, host):
                if is_direct:
                    self.is_refused = False
                    await self._connect_directly(call, host)
                elif await (relayed := RelayedCall(call)).is_ready() and self._link is not None:
                    with contextlib.suppress(asyncio.TimeoutError, Malformed):
                        await self._connect(route, relayed, self._link.peer_host)
        except Unreachable as error:
            if is_direct:
                self.is_refused = error.is_refused
                self._complain(str(error))
        if self._opening is asyncio.current_task():
            self._opening = None
        if self._wanted is route:
            self._wanted = self._direct
        self._review(random.SystemRandom().uniform(*_RETRY_SECONDS) if is_direct else 0.0)

    async def _connect_directly(self, call: ClientCall, host: str) -> None:
        address = self._direct.address
        try:
            if self._stream is not None:
                await asyncio.wait_for(call.wait_for_connection(), _GREETING_SECONDS)
            link = await self._connect(self._direct, call, host)
        except asyncio.TimeoutError:
            self._complain(f"{address} does not answer")
        except (Malformed, *streams.BROKEN):
            details = await call.details() if call.done() else ""
            is_tls = "SSL_ERROR_SSL" in details and "WRONG_VERSION_NUMBER" not in details
            self._complain(
                f"{address} has another secret, or belongs to another job"
                if is_tls
                else f"{address} does not answer as Mulligan would"
            )
        else:
            if link and call.done() and await call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                link.end(f"a frame is over {FRAME_BYTES >> 20} MiB")

    async def _connect(self, route: Route, call: streams.Call, host: str) -> Link | None:
        """Returns the link that it has carried, if any."""
        if self._is_closed or (self._link is None and self._stream is not None):
            return None  # The session has ended while it was about to move.
        link, greeting, previous = self._link or Link(self._codec), self._greeting, self._stream
        stream = streams.Stream(link, call)
        if previous is not None:
            # The greeting says how much has been received, so nothing more may come the old way.
            link.hand_over(stream)
            self._stream = stream
        try:
            reply = await asyncio.wait_for(self._greet(call, greeting, link.received), _GREETING_SECONDS)
            if previous is not None:
                previous.drop()
                previous = None  # gRPC keeps a connection for as long as anything refers to its call
            elif greeting is not self._greeting:
                return None
            if reply.greeting.session == greeting.session:
                link.peer_host, self._stream, self._route = host, stream, route
                await self._carry(link, stream, greeting, reply.received)
                return link
            # A relay may lead to the wrong server, so only the direct address is believed.
            if route is self._direct and reply.ending.session == self._greeting.session:
                if self._link is None:
                    self._greeting = Greeting(session=os.urandom(16))
                link.end(decode_reason(reply.ending.reason))
            return None
        finally:
            link.detach(stream)
            if previous is not None:
                previous.drop()
            if self._stream is stream:
                self._stream = None
                self._complain(f"the connection to {route.address} has ended")

    async def _greet(self, call: streams.Call, greeting: Greeting, received: int) -> Frame:
        greeting.attempt += 1
        with contextlib.suppress(*streams.BROKEN):  # The read tells why.
            await call.write(
                Frame(received=received, greeting=greeting, ending=self._ending).SerializeToString()
            )
        data = await call.read()
        if not isinstance(data, bytes):
            raise Malformed("a greeting has had no reply")
        return parse(data)

    async def _carry(self, link: Link, stream: streams.Stream, greeting: Greeting, received: int) -> None:
        is_new, greeting.resumes = not greeting.resumes, True
        if is_new:
            self._link, link.on_over = link, lambda: self._forget(link)
        self.problem, self._opening = "", None
        link.attach(stream, received)
        if is_new:
            link.call(self._on_link, link)
        self._review()
        await stream.run()

    def _complain(self, problem: str) -> None:
        if self._stream is None:
            self.problem = problem

    def _forget(self, link: Link) -> None:
        self._ending = Ending(session=self._greeting.session, reason=encode_reason(link.close_reason or ""))
        self._link, self._greeting, self._wanted = None, Greeting(session=os.urandom(16)), self._direct


# The loop keeps no task alive, and a closed dialer may have frames to send after its owner has let go of it.
_dialling: set[asyncio.Task[None]] = set()
