"""Saves TCP connections without repair mode, which only root may use.

A connection whose ends are both stopped is no more than the bytes that each has yet to read. These are
copied and left in place. remake.py puts them into a new connection.
"""

import contextlib
import os
import resource
import socket
import struct
import termios
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from mulligan.criu import rights
from mulligan.criu.manifest import Connection
from mulligan.criu.tcp import netlink, repair
from mulligan.criu.tcp.socket_scan import Network, Place, is_tcp, sockets_among
from mulligan.criu.tree import Held
from mulligan.errors import CriuError
from mulligan.protocol.routes import Endpoint, Route, host_of

_SETTLE_SECONDS = 3.0
_POLL_SECONDS = 0.002
_SO_BUF_LOCK = 72
_LARGEST_OPTION = 16
_OPTIONS = {
    socket.SOL_SOCKET: "SO_KEEPALIVE SO_LINGER SO_OOBINLINE SO_RCVLOWAT SO_RCVTIMEO SO_SNDTIMEO",
    socket.IPPROTO_TCP: "TCP_NODELAY TCP_CORK TCP_KEEPIDLE TCP_KEEPINTVL TCP_KEEPCNT TCP_USER_TIMEOUT",
    socket.IPPROTO_IP: "IP_TOS",
}
_HAS_SENT_END = (repair.FIN_WAIT1, repair.FIN_WAIT2, repair.CLOSING, repair.LAST_ACK, repair.CLOSE)
# CRIU keeps the sockets that it inherits in the queue of another, where each takes up to this much.
_QUEUED_SIZE = 1024
_PACKED_SIZE = 64  # with proxy/criu/fd_store.c, or in our request to CRIU
_OTHER_DESCRIPTORS = 100


def save(descriptors: Iterable[Held], inner: Mapping[int, int]) -> list[Connection]:
    """`inner` maps our pids to those in the images."""
    holders = defaultdict(list)
    for held in descriptors:
        holders[held.inode].append(held)
    ends: dict[Place, tuple[Route, list[tuple[int, int]]]] = {}
    for same in holders.values():
        for place in sockets_among(same):
            with place.borrow() as end:
                if is_tcp(end) and (route := _route(end)):
                    ends[place] = route, [(inner[held.pid], held.fd) for held in same if held.fd is not None]
    _check_count(len(ends))
    places = {route: place for place, (route, _) in ends.items()}
    _deliver(
        [(route, places[route], places[route.reverse()]) for route in places if route.reverse() in places]
    )
    saved = []
    for place, (route, holding) in ends.items():
        with place.borrow() as end:
            saved.append(_read(end, route, holding))
            # Or what the kernel keeps of it once it is killed would hold the port for a minute.
            end.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return saved


def receive_last_bytes(descriptors: Iterable[Held]) -> None:
    """What was sent on a socket that is closed by now may still wait in the kernel, where no dump sees it."""
    if leaving := Network(descriptors).leaving:
        closing = netlink.tcp_sockets((repair.FIN_WAIT1, repair.CLOSING, repair.LAST_ACK))
        routes = {each.route.reverse() for each in closing if not each.held} & leaving.keys()
        _deliver([(route, None, leaving[route]) for route in routes])


def most_inherited(is_packed: bool = False) -> int:
    """Outside a namespace, CRIU's file capabilities turn off the library that packs them."""
    each_size = _PACKED_SIZE if is_packed else _QUEUED_SIZE
    return 2 * int(Path("/proc/sys/net/core/wmem_max").read_text()) // each_size - _OTHER_DESCRIPTORS


def make_room(end: repair.Socket) -> None:
    """Grows the receive buffer. Unlike SO_RCVBUF, this may reach the size that TCP would choose itself."""
    before = end.getsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 2**31 - 1)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, before)


def _route(end: repair.Socket) -> Route | None:
    """None if there is nothing to save."""
    if (state := repair.state(end)) in (repair.LISTEN, repair.SYN_SENT):
        return None
    if state == repair.CLOSE and not repair.count(end, termios.FIONREAD):
        return None
    try:
        return repair.route(end)
    except OSError:  # It was reset, and the bytes that came before can still be read.
        return Route(repair.source(end), Endpoint(host_of(bytes(4)), 0))


def _check_count(count: int) -> None:
    is_packed = count > most_inherited() and not rights.why_no_namespace()
    limits = {
        "`sysctl net.core.wmem_max`": most_inherited(is_packed),
        "`ulimit -Hn`": resource.getrlimit(resource.RLIMIT_NOFILE)[1] - _OTHER_DESCRIPTORS,
    }
    for name, most in limits.items():
        if count > most:
            raise CriuError(f"the job has {count} TCP sockets here, and {name} allows restoring only {most}")


def _deliver(directions: Sequence[tuple[Route, Place | None, Place]]) -> None:
    """Waits until every byte that was sent is in its receiver's queue, since no other can be read."""

    def is_delivered(sender: Place | None, receiver: Place) -> bool:
        with (
            sender.borrow() if sender else contextlib.nullcontext() as sending,
            receiver.borrow() as receiving,
        ):
            if sending is None:
                if repair.has_received_end(receiving):
                    return True
            elif repair.state(sending) == repair.CLOSE or not repair.count(sending, termios.TIOCOUTQ):
                return True
            if sending is None or repair.count(sending, repair.SIOCOUTQNSD):
                make_room(receiving)
                if repair.count(receiving, termios.FIONREAD):  # This announces the new room.
                    receiving.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            receiving.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            return False

    deadline = time.monotonic() + _SETTLE_SECONDS
    while directions := [each for each in directions if not is_delivered(*each[1:])]:
        if time.monotonic() > deadline:
            raise CriuError(f"the connection {directions[0][0]} has more unread data than can be saved")
        time.sleep(_POLL_SECONDS)


def _read(end: repair.Socket, route: Route, holders: list[tuple[int, int]]) -> Connection:
    # First, so that no byte can arrive between the copy and the end.
    has_received_end = repair.has_received_end(end)
    size = repair.count(end, termios.FIONREAD)
    if len(unread := end.recv(size, socket.MSG_PEEK | socket.MSG_DONTWAIT) if size else b"") != size:
        raise CriuError(f"the unread data of the connection {route} cannot be copied")
    named = ((level, getattr(socket, name)) for level, names in _OPTIONS.items() for name in names.split())
    options = [(level, option, end.getsockopt(level, option, _LARGEST_OPTION)) for level, option in named]
    with contextlib.suppress(OSError):  # Before Linux 5.15, nothing tells whether the job chose these.
        for bit, option in enumerate((socket.SO_SNDBUF, socket.SO_RCVBUF)):
            if end.getsockopt(socket.SOL_SOCKET, _SO_BUF_LOCK) >> bit & 1:
                asked = end.getsockopt(socket.SOL_SOCKET, option) // 2
                options.append((socket.SOL_SOCKET, option, struct.pack("i", asked)))
    values = [(level, option, value.hex()) for level, option, value in options]
    has_sent_end, is_blocking = repair.state(end) in _HAS_SENT_END, os.get_blocking(end.fileno())
    return Connection(
        holders, route, end.family, is_blocking, values, unread.hex(), has_sent_end, has_received_end
    )
