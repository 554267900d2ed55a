"""Makes new connections in place of those that streams.py has saved, for a restored tree to inherit.

Each end sends the bytes that it had yet to read to its peer, which sends them back. The nodes of a cluster do
this at the same time.
"""

import asyncio
import contextlib
import hashlib
import socket
import struct
from collections.abc import Collection, Mapping, Sequence

from mulligan.criu import sockets
from mulligan.criu.manifest import Connection
from mulligan.criu.tcp import repair, streams
from mulligan.errors import CriuError
from mulligan.protocol.routes import Endpoint, Route, family_of, packed

_SECONDS = 120.0  # Other nodes may have files to put back first.
_RETRY_SECONDS = 0.05
_LENGTH = struct.Struct("!Q")
_GREETING_SIZE = 32


def remake(
    saved: Sequence[Connection],
    routes: Mapping[Route, Route],
    listening: Collection[int],
    token: str,
    stack: contextlib.ExitStack,
) -> dict[Route, int]:
    """Returns a descriptor for each connection that goes on. `stack` closes them.

    `routes` leads from old to new for those to other nodes, which alone know `token`. `listening` has the
    ports of the tree's listeners.
    """
    ends = {each.route: each for each in saved}
    if missing := routes.keys() - ends.keys():
        raise CriuError(f"the dump has no connection {min(missing)}")
    made = asyncio.run(_Maker(ends, routes, listening, token, stack).make_all())
    return {route: end.fileno() for route, end in made.items()}


class _Maker:
    def __init__(
        self,
        ends: Mapping[Route, Connection],
        routes: Mapping[Route, Route],
        listening: Collection[int],
        token: str,
        stack: contextlib.ExitStack,
    ) -> None:
        self._ends, self._routes, self._listening = ends, routes, listening
        self._token, self._stack = token, stack
        self._arrivals: dict[bytes, asyncio.Future[socket.socket]] = {}
        """For each connection to another node, by the greeting that its other end would send."""
        self._made: dict[Route, socket.socket] = {}
        self._helpers: list[asyncio.Task[None]] = []
        """These end with the event loop."""

    async def make_all(self) -> dict[Route, socket.socket]:
        work, doors = {}, set()
        for old, saved in self._ends.items():
            if new := self._routes.get(old):
                arrival = self._arrivals[self._greeting(old.reverse())] = asyncio.Future()
                # If the listener that accepted it has been closed, both ends dial and the lower one listens.
                is_server = old.source.port in self._listening
                if is_server or old.source < old.destination:
                    doors.add((saved.family, new.source))
                if not is_server:
                    self._helpers.append(asyncio.create_task(self._dial(saved, new, arrival)))
                work[old] = asyncio.create_task(self._join(saved, arrival))
            elif peer := self._ends.get(old.reverse()):
                if old.source <= old.destination:
                    work[old] = asyncio.create_task(self._pair(saved, peer))
            elif saved.has_received_end:
                work[old] = asyncio.create_task(self._pair(saved, None))
        self._helpers += (asyncio.create_task(self._listen(*door)) for door in doors)
        if work:
            await asyncio.wait(work.values(), timeout=_SECONDS, return_when=asyncio.FIRST_EXCEPTION)
        for old, task in sorted(work.items(), key=lambda each: not each[1].done()):
            if not task.done() or task.exception():
                cause = task.exception() if task.done() else f"it took over {_SECONDS:.0f} seconds"
                raise CriuError(f"cannot make the connection {self._routes.get(old, old)}: {cause}")
        return self._made

    def _greeting(self, old: Route) -> bytes:
        return hashlib.sha256(f"{self._token} {old}".encode()).digest()

    async def _pair(self, saved: Connection, peer: Connection | None) -> None:
        """Both ends are here, or the other one had closed."""
        route, other = saved.route, peer or saved._replace(unread="", options=[])
        if peer is saved:
            raise CriuError("it leads to itself")
        if not (peer and all(sockets.is_local(each.host) for each in (route.source, route.destination))):
            host = "127.0.0.1" if family_of(route.source.host) == socket.AF_INET else "::1"
            route = Route(Endpoint(host, 0), Endpoint(host, 0))
        try:
            ours, theirs = _connected(saved.family, other.family, route)
        except OSError:  # One of its ports is taken.
            anywhere = Route(Endpoint(route.source.host, 0), Endpoint(route.destination.host, 0))
            ours, theirs = _connected(saved.family, other.family, anywhere)
        for end in (ours, theirs):
            self._stack.enter_context(end)
        await asyncio.gather(_refill(ours, saved), _refill(theirs, other))
        self._made[saved.route] = ours
        if peer:
            self._made[peer.route] = theirs
        else:
            theirs.close()

    async def _join(self, saved: Connection, arrival: asyncio.Future[socket.socket]) -> None:
        self._made[saved.route] = end = self._stack.enter_context(await arrival)
        await _refill(end, saved)

    async def _dial(self, saved: Connection, new: Route, arrival: asyncio.Future[socket.socket]) -> None:
        loop = asyncio.get_running_loop()
        while not arrival.done():
            with contextlib.suppress(OSError), _bound(saved.family, Endpoint(new.source.host, 0)) as end:
                await loop.sock_connect(end, _address(saved.family, new.destination))
                if end.getsockname() != end.getpeername():
                    await loop.sock_sendall(end, greeting := self._greeting(saved.route))
                    if await _receive(end, _GREETING_SIZE) == hashlib.sha256(greeting).digest():
                        arrival.set_result(end.dup())
            await asyncio.sleep(_RETRY_SECONDS)

    async def _listen(self, family: int, door: Endpoint) -> None:
        while True:  # What is left of the job's last run may hold the port for a while.
            with contextlib.suppress(OSError), _bound(family, door) as listener:
                listener.listen(socket.SOMAXCONN)
                while True:
                    end, _ = await asyncio.get_running_loop().sock_accept(listener)
                    self._helpers.append(asyncio.create_task(self._admit(end)))
            await asyncio.sleep(_RETRY_SECONDS)

    async def _admit(self, end: socket.socket) -> None:
        with contextlib.suppress(OSError), end:
            arrival = self._arrivals.get(greeting := await _receive(end, _GREETING_SIZE))
            if arrival and not arrival.done():
                end.send(hashlib.sha256(greeting).digest())
                arrival.set_result(end.dup())


def _address(family: int, endpoint: Endpoint) -> tuple[str, int]:
    return socket.inet_ntop(family, packed(endpoint.host, family)), endpoint.port


def _bound(family: int, endpoint: Endpoint) -> socket.socket:
    """It keeps SO_REUSEADDR, so that CRIU can bind the tree's listener to the same port."""
    with socket.socket(family) as end:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if family == socket.AF_INET6:
            end.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        end.setblocking(False)
        end.bind(_address(family, endpoint))
        return end.dup()


def _connected(family: int, other_family: int, route: Route) -> tuple[socket.socket, socket.socket]:
    with _bound(family, route.source) as listener, _bound(other_family, route.destination) as theirs:
        listener.listen()
        for end in (listener, theirs):
            end.settimeout(_SECONDS)
        theirs.connect(_address(other_family, Endpoint(route.source.host, listener.getsockname()[1])))
        while True:
            ours, _ = listener.accept()
            with ours:
                if repair.route(ours).destination == repair.source(theirs):
                    return ours.dup(), theirs.dup()


async def _receive(end: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (more := await asyncio.get_running_loop().sock_recv(end, size - len(data))):
            raise ConnectionError("its other end was closed")
        data += more
    return bytes(data)


async def _refill(end: socket.socket, saved: Connection) -> None:
    async def receive_theirs() -> bytes:
        return await _receive(end, *_LENGTH.unpack(await _receive(end, _LENGTH.size)))

    loop = asyncio.get_running_loop()
    end.setblocking(False)
    if unread := bytes.fromhex(saved.unread):
        streams.make_room(end)
    sending = loop.sock_sendall(end, _LENGTH.pack(len(unread)) + unread)
    _, theirs = await asyncio.gather(sending, receive_theirs())
    await loop.sock_sendall(end, theirs)
    for level, option, value in saved.options:
        end.setsockopt(level, option, bytes.fromhex(value))
    if saved.has_sent_end:
        end.shutdown(socket.SHUT_WR)
    end.setblocking(saved.is_blocking)
