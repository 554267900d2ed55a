"""The side of a link that connects, and keeps connecting."""

import asyncio
import contextlib
import os
import random
from collections.abc import Callable

import grpc

from mulligan.network import streams
from mulligan.network.credentials import Credentials
from mulligan.network.link import FRAME_BYTES, Link, decode_reason, encode_reason, parse
from mulligan.network.relay.forwarder import RelayedCall
from mulligan.network.streams import ClientCall, State, StreamTransport, Target, Unreachable
from mulligan.protocol.wire import VERSION, Malformed
from mulligan.rpc.link_pb2 import Ending, Frame, Greeting

_RETRY_SECONDS = 0.1, 0.25
_GREETING_SECONDS = 30.0


class Dialer:
    """Calls `on_link` at the first connection, and with a new link whenever a session is over."""

    def __init__(
        self,
        credentials: Credentials,
        address: str,
        on_link: Callable[[Link], None],
        background: bool = False,
    ) -> None:
        self.state = State.STARTING
        self._credentials, self._on_link, self._background = credentials, on_link, background
        self._direct = self._wanted = Target(credentials, address, background)
        self._greeting = Greeting(session=os.urandom(16))
        self._ending: Ending | None = None
        self.link: Link | None = None
        """While there is a session."""
        self._is_closed = False
        # Each connection is a task. While a session moves, one carries it and the next is being opened.
        self._opening: asyncio.Task[None] | None = None
        self._stream: StreamTransport | None = None
        self._target = self._direct
        """That of `_stream`."""
        self._review()

    @property
    def problem(self) -> str:
        """Why it is not connected, for the user. Empty while it is."""
        if self.state in (State.DIRECT, State.RELAYED):
            return ""
        return str(self.state.value).format(address=self._direct.address, host=self._direct.host)

    def via(self, address: str | None) -> None:
        """Moves the session to that relay, or back. If the relay fails or the session ends, it is direct."""
        if address is None:
            self._wanted = self._direct
        elif self._wanted is self._direct or self._wanted.address != address:
            self._wanted = Target(self._credentials, address, self._background)
        self._review()

    def close(self) -> None:
        """Closes its link too. What was sent still goes out if the loop runs on, as it does for a `flush`."""
        self._is_closed = True
        if self.link is not None:
            self.link.close()
        if self._opening is not None and self._stream is None:
            self._opening.cancel()

    def _review(self, pause: float = 0.0) -> None:
        target = self._direct if self.link is None else self._wanted
        must_move = self.link is not None and target is not self._target
        if (self._stream is None or must_move) and self._opening is None and not self._is_closed:
            self._opening = asyncio.get_running_loop().create_task(self._dial(target, pause))
            _dialling.add(self._opening)
            self._opening.add_done_callback(_dialling.discard)

    async def _dial(self, target: Target, pause: float) -> None:
        is_direct = target is self._direct
        await asyncio.sleep(pause)
        try:
            async with target.call(streams.DIRECT if is_direct else streams.RELAY) as (call, host):
                if is_direct:
                    await self._connect_directly(call, host)
                elif await (relayed := RelayedCall(call)).is_ready() and self.link is not None:
                    with contextlib.suppress(asyncio.TimeoutError, Malformed):
                        await self._connect(target, relayed, self.link.remote_host)
        except Unreachable as error:
            if is_direct:
                self._note_failure(error.state)
        if self._opening is asyncio.current_task():
            self._opening = None
        if self._wanted is target:
            self._wanted = self._direct
        self._review(random.SystemRandom().uniform(*_RETRY_SECONDS) if is_direct else 0.0)

    async def _connect_directly(self, call: ClientCall, host: str) -> None:
        try:
            if self._stream is not None:
                await asyncio.wait_for(call.wait_for_connection(), _GREETING_SECONDS)
            link = await self._connect(self._direct, call, host)
        except asyncio.TimeoutError:
            self._note_failure(State.SILENT)
        except (Malformed, *streams.BROKEN):
            is_untrusted = await self._credentials.is_untrusted(host, self._direct.port)
            self._note_failure(State.WRONG_SECRET if is_untrusted else State.NOT_MULLIGAN)
        else:
            if link and call.done() and await call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                link.end(f"a frame is over {FRAME_BYTES >> 20} MiB")

    async def _connect(self, target: Target, call: streams.Call, host: str) -> Link | None:
        """Returns the link that it has carried, if any."""
        if self._is_closed or (self.link is None and self._stream is not None):
            return None  # The session has ended while it was about to move.
        link, greeting, previous = self.link or Link(), self._greeting, self._stream
        stream = StreamTransport(link, call)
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
                link.remote_host, self._stream, self._target = host, stream, target
                await self._carry(link, stream, greeting, reply.received)
                return link
            # A relay may lead to the wrong server, so only the direct address is believed.
            if target is self._direct and reply.ending.session == self._greeting.session:
                if self.link is None:
                    self._greeting = Greeting(session=os.urandom(16))
                link.end(decode_reason(reply.ending.reason))
            return None
        finally:
            link.detach(stream)
            if previous is not None:
                previous.drop()
            if self._stream is stream:
                self._stream, self.state = None, State.BROKEN

    async def _greet(self, call: streams.Call, greeting: Greeting, received: int) -> Frame:
        greeting.attempt += 1
        first = Frame(version=VERSION, received=received, greeting=greeting, ending=self._ending)
        with contextlib.suppress(*streams.BROKEN):  # The read tells why.
            await call.write(first.SerializeToString())
        data = await call.read()
        if not isinstance(data, bytes):
            raise Malformed("a greeting has had no reply")
        if (reply := parse(data)).version != VERSION:
            raise Unreachable(State.OTHER_VERSION)
        return reply

    async def _carry(self, link: Link, stream: StreamTransport, greeting: Greeting, received: int) -> None:
        is_new, greeting.resumes = not greeting.resumes, True
        if is_new:
            self.link, link.on_over = link, lambda: self._forget(link)
        self.state, self._opening = State.DIRECT if self._target is self._direct else State.RELAYED, None
        link.attach(stream, received)
        if is_new:
            link.call(self._on_link, link)
        self._review()
        await stream.run()

    def _note_failure(self, state: State) -> None:
        if self._stream is None:
            self.state = state

    def _forget(self, link: Link) -> None:
        self._ending = Ending(session=self._greeting.session, reason=encode_reason(link.close_reason or ""))
        self.link, self._greeting, self._wanted = None, Greeting(session=os.urandom(16)), self._direct


# The loop keeps no task alive, and a closed dialer may have frames to send after its owner has let go of it.
_dialling: set[asyncio.Task[None]] = set()
