"""The side of links that listens."""

import asyncio
import contextlib
import socket
import urllib.parse
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeAlias

import grpc
import msgspec

from mulligan.errors import MulliganError
from mulligan.network import streams
from mulligan.network.credentials import Credentials
from mulligan.network.link import Link, decode_reason, encode_reason, parse
from mulligan.network.relay.forwarder import Relay
from mulligan.network.relay.mux import Mux, MuxStream, MuxTransport
from mulligan.protocol.routes import Endpoint
from mulligan.protocol.wire import VERSION, Malformed
from mulligan.rpc.link_pb2 import Ending, Frame, Item

_Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_STOP_SECONDS = 0.5
# It is for dialers to leave a silent relay. This only frees what is left of its mux connection.
_MUX_TIMEOUT_SECONDS = 30.0
_REASONS_KEPT = 10_000
# Versions 1 and 2 do not look at the greeting's version, and would dial for ever. This is their `Dismissed`.
_OLD_DISMISSAL = bytes.fromhex("86bd410f") + msgspec.msgpack.encode(
    (b'{"steps": null, "ranks": []}', b"this node has another version of Mulligan than node 0", 1)
)
_OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_ping_strikes", 0),
    # All of a job's nodes may dial at once.
    ("grpc.server.max_pending_requests", 1 << 20),
    ("grpc.server.max_pending_requests_hard_limit", 1 << 20),
]


class _Session(NamedTuple):
    link: Link
    attempt: int


class Server:
    def __init__(self, credentials: Credentials, on_link: Callable[[Link], None], relay_to: str = "") -> None:
        """Dialers of the server at `relay_to` may come `via` this one."""
        self._credentials, self._on_link = credentials, on_link
        self._server: grpc.aio.Server | None = None
        self._sessions: dict[bytes, _Session] = {}
        self._reasons: dict[bytes, str] = {}
        """Why the latest sessions ended, for dialers that were not connected then."""
        self._muxes: set[Mux] = set()
        self._relay = Relay(credentials, relay_to)

    async def start(self, host: str, port: int, *services: grpc.GenericRpcHandler) -> int:
        """Returns the port. An empty host means all interfaces. Only the job's nodes may call `services`."""
        server = grpc.aio.server(options=[*streams.OPTIONS, *_OPTIONS])
        handlers = {
            streams.DIRECT: _handler(self._serve_stream),
            streams.RELAY: _handler(lambda context: self._relay.forward(context, _host_of(context.peer()))),
            streams.MUX: _handler(self._serve_mux),
        }
        links = grpc.method_handlers_generic_handler(streams.SERVICE, handlers)
        server.add_generic_rpc_handlers([links, *services])
        host = host.strip("[]")
        problem = f"cannot listen on port {port}" + f" of {host}" * bool(host)
        try:
            # gRPC would not say what is wrong, and would settle for one of a name's addresses.
            loop = asyncio.get_running_loop()
            found = await loop.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
            family, *_, address = min(found, key=lambda each: each[0])
            socket.create_server(address, family=family).close()
            endpoint = Endpoint(str(address[0]) if host else "::", port)
            port = server.add_secure_port(str(endpoint), self._credentials.server)
        except OSError as error:
            raise MulliganError(f"{problem}: {(error.strerror or str(error)).partition(' (')[0]}") from None
        except RuntimeError:
            raise MulliganError(problem) from None
        self._server = server
        await server.start()
        return port

    async def stop(self) -> None:
        """Closes every link."""
        server, self._server = self._server, None
        for session in list(self._sessions.values()):
            session.link.close("the other side has stopped listening")
        for mux in self._muxes:
            mux.finish()
        self._relay.close()
        if server is not None:
            await server.stop(_STOP_SECONDS)

    async def _serve_stream(self, context: _Context) -> None:
        with contextlib.suppress(Malformed, *streams.BROKEN):
            data = await context.read()
            if not isinstance(data, bytes):
                return
            first = parse(data)
            if first.greeting.session and first.version != VERSION:
                await _refuse_version(first, context)
                return
            link, is_new, reply = self._admit(first)
            if link is None:
                if reply:
                    await context.write(reply)
                return
            link.remote_host = _host_of(context.peer())
            stream = streams.StreamTransport(link, context)
            link.attach(stream, first.received)
            if is_new:
                link.call(self._on_link, link)
            await stream.run(reply)

    async def _serve_mux(self, context: _Context) -> None:
        def on_stream(stream: MuxStream) -> None:
            stream.on_frame = lambda data: self._serve_mux_stream(stream, data)

        if self._server is not None:
            self._muxes.add(mux := Mux(on_stream, _MUX_TIMEOUT_SECONDS))
            try:
                await mux.run(context)
            finally:
                self._muxes.remove(mux)

    def _serve_mux_stream(self, stream: MuxStream, data: bytes) -> None:
        try:
            first = parse(data)
        except Malformed:
            stream.close()
            return
        link, is_new, reply = self._admit(first)
        stream.send(reply)
        if link is None:
            stream.close()
            return
        MuxTransport(link, stream, first.received)
        # A session keeps its host, since a relay may know the dialer by an address that others cannot use.
        if is_new:
            link.remote_host = stream.host
            link.call(self._on_link, link)

    def _admit(self, first: Frame) -> tuple[Link | None, bool, bytes]:
        """The link that a greeting is for, whether that is new, and the reply if there is one."""
        greeting, name = first.greeting, first.greeting.session
        if previous := self._sessions.get(first.ending.session):
            previous.link.end(decode_reason(first.ending.reason))
        session = self._sessions.get(name)
        is_stale = session is not None and greeting.attempt <= session.attempt
        if self._server is None or not name or is_stale or first.version != VERSION:
            return None, False, b""
        if session is None and (greeting.resumes or name in self._reasons):
            reason = encode_reason(self._reasons.get(name, "the other side has restarted"))
            refusal = Frame(version=VERSION, ending=Ending(session=name, reason=reason))
            return None, False, refusal.SerializeToString()

        link = session.link if session else Link()
        self._sessions[name] = _Session(link, greeting.attempt)
        link.on_over = lambda: self._forget(name)
        reply = Frame(version=VERSION, received=link.received, greeting=greeting)
        return link, session is None, reply.SerializeToString()

    def _forget(self, name: bytes) -> None:
        self._reasons[name] = self._sessions.pop(name).link.close_reason or ""
        if len(self._reasons) > _REASONS_KEPT:
            del self._reasons[next(iter(self._reasons))]


async def _refuse_version(first: Frame, context: _Context) -> None:
    for frame in Frame(version=VERSION, greeting=first.greeting), Frame(items=[Item(body=_OLD_DISMISSAL)]):
        await context.write(frame.SerializeToString())
    while isinstance(await context.read(), bytes):  # until the dialer has read that, and leaves
        pass


def _handler(method: Callable[[_Context], Awaitable[None]]) -> Any:
    async def serve(_: object, context: _Context) -> None:
        with contextlib.suppress(*streams.BROKEN):
            # Apart from the first write: gRPC cannot end a stream while its headers are on their way.
            await context.send_initial_metadata(())
            await method(context)

    return grpc.stream_stream_rpc_method_handler(serve)


def _host_of(peer: str) -> str:
    """From gRPC's `ipv4:10.0.0.1:80` or `ipv6:%5B::1%5D:80`."""
    return urllib.parse.unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]")
