"""The TCP sockets of a stopped process tree, and which of them connect to other processes."""

import contextlib
import socket
import stat
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mulligan.criu import tree
from mulligan.criu.tcp import netlink, repair
from mulligan.host import linux
from mulligan.protocol.routes import Endpoint, Route, Survey

WILDCARD = "0.0.0.0", "::"
# An acknowledgement is delayed for up to 0.2 seconds, and so is what a cork holds.
_SETTLE_SECONDS = 0.5
_POLL_SECONDS = 0.005


class Place(NamedTuple):
    """Where a socket is. We duplicate it for each use, as a TCPStore may have more than our limit allows."""

    pid: int
    fd: int

    @contextlib.contextmanager
    def borrow(self) -> Iterator[repair.Socket]:
        with contextlib.closing(repair.Socket(fileno=linux.duplicate(self.pid, self.fd))) as end:
            yield end


def sockets_among(descriptors: Iterable[tree.Held]) -> list[Place]:
    """Each of them once."""
    places = {
        held.inode: Place(held.pid, held.fd)
        for held in descriptors
        if held.fd is not None and stat.S_ISSOCK(held.status.st_mode)
    }
    return list(places.values())


def is_tcp(end: repair.Socket) -> bool:
    internet = end.family in (socket.AF_INET, socket.AF_INET6)
    return internet and (end.type, end.proto) == (socket.SOCK_STREAM, socket.IPPROTO_TCP)


class Network:
    def __init__(self, descriptors: Iterable[tree.Held]) -> None:
        self._connected: dict[Route, Place] = {}
        self._listeners: set[Endpoint] = set()
        for place in sockets_among(descriptors):
            # One that is refused or reset just now has no peer.
            with place.borrow() as end, contextlib.suppress(OSError):
                state = repair.state(end) if is_tcp(end) else repair.CLOSE
                if state == repair.LISTEN:
                    host, port = repair.source(end).address
                    self._listeners.add(Endpoint("" if host in WILDCARD else host, port))
                elif state != repair.CLOSE:
                    self._connected[repair.route(end)] = place
        self.leaving = {
            route: place for route, place in self._connected.items() if route.reverse() not in self._connected
        }

    def survey(self) -> Survey:
        deadline = time.monotonic() + _SETTLE_SECONDS
        busy = list(self.leaving)
        while (busy := [route for route in busy if not self._settles(route)]) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        waiting = self._waiting()
        inner = {route.reverse() for route in waiting} & self.leaving.keys()
        inner |= {route.reverse() for route in inner}
        closed = {route for route in busy if self._is_closed(route)}
        routes = {*self.leaving, *waiting} - inner - closed
        unsettled = routes & {*busy, *waiting}
        return Survey(tuple(sorted(routes)), tuple(sorted(unsettled)), tuple(sorted(self._listeners)))

    def silence(self) -> None:
        """From now on the sockets close without sending anything."""
        for place in self.leaving.values():
            with contextlib.suppress(OSError), place.borrow() as end:
                repair.switch(end, repair.ON)

    def _settles(self, route: Route) -> bool:
        with self.leaving[route].borrow() as end:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)  # Its peer is waiting likewise.
            return repair.is_settled(end)

    def _is_closed(self, route: Route) -> bool:
        with self.leaving[route].borrow() as end:
            return repair.state(end) == repair.CLOSE

    def _waiting(self) -> set[Route]:
        """The connections that the listeners have yet to accept."""
        states = (repair.SYN_RECV, repair.ESTABLISHED, repair.CLOSE_WAIT)
        return {
            listed.route
            for listed in (netlink.tcp_sockets(states) if self._listeners else ())
            if not listed.held
            and self._listeners & {listed.route.source, Endpoint("", listed.route.source.port)}
        }
