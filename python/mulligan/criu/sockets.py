"""The sockets that are left to CRIU: connections within the tree survive, and others come back closed."""

import contextlib
import errno
import ipaddress
import os
import socket
import struct
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from mulligan.criu import external_fds
from mulligan.criu.images import Images, Message
from mulligan.criu.manifest import Shared
from mulligan.criu.tcp import netlink, repair
from mulligan.criu.tcp.repair import CLOSE, CLOSE_WAIT, ESTABLISHED, LISTEN
from mulligan.criu.tcp.socket_scan import WILDCARD, Place, is_tcp, sockets_among
from mulligan.criu.tree import Held
from mulligan.errors import CriuError
from mulligan.protocol.routes import Endpoint, Route, family_of, host_of

_SHUT_BOTH = 3
_UNIX_EXTERN = 1
_LOOPBACK = "127.0.0.1", "::1"
_TIME_WAIT_SECONDS = 65.0
_POLL_SECONDS = 0.1
_CLOSING = (repair.FIN_WAIT1, repair.FIN_WAIT2, repair.TIME_WAIT, repair.LAST_ACK, repair.CLOSING)


class Live:
    """The sockets of a stopped tree.

    CRIU puts a connection into repair mode to read it. If CRIU is killed then, the connection stays unusable.
    """

    def __init__(self, descriptors: Iterable[Held]) -> None:
        self.externals: list[str] = []
        self._connections: list[tuple[Place, int]] = []
        for place in sockets_among(descriptors):
            with place.borrow() as end:
                if end.family == socket.AF_UNIX:
                    # CRIU heeds this only if it finds that the peer is not in the tree.
                    self.externals.append(f"unix[{os.fstat(end.fileno()).st_ino}]")
                elif is_tcp(end) and repair.state(end) != LISTEN:
                    self._connections.append((place, end.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR)))

    def end_repair(self) -> None:
        for place, reuse in self._connections:
            with contextlib.suppress(OSError), place.borrow() as end:
                if end.getsockopt(socket.IPPROTO_TCP, repair.TCP_REPAIR):
                    repair.switch(end, repair.OFF_WITHOUT_PROBE)
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)


@contextlib.contextmanager
def cut_unix(images: Images, shared: Collection[Shared]) -> Iterator[tuple[list[Shared], dict[str, int]]]:
    """Yields the places of Unix sockets whose peer was not dumped, and by name a closed socket for each."""
    with images.edit("files") as files:
        peers = {file.usk.ino for file in files if file.usk.uflags & _UNIX_EXTERN}
        files[:] = [file for file in files if not file.usk.uflags & _UNIX_EXTERN]
        cut = {file.id: file.usk for file in files if file.HasField("usk") and file.usk.peer in peers}
    taken = {(place.pid, place.fd) for place in shared}
    places, closed = [], {}
    with contextlib.ExitStack() as stack:
        for pid, fd, file_id in external_fds.holders(images, cut):
            if (pid, fd) in taken:
                continue
            name = f"closed socket {file_id}"
            places.append(Shared(pid, fd, name))
            if name not in closed:
                end, peer = socket.socketpair(socket.AF_UNIX, cut[file_id].type)
                peer.close()
                end.setblocking(not cut[file_id].flags & socket.SOCK_NONBLOCK)
                closed[name] = stack.enter_context(end).fileno()
        yield places, closed


def make_folders(images: Images) -> None:
    """A DataLoader's workers listen in temporary folders, which are gone after an exit or a reboot."""
    for end in (file.usk for file in images.read("files") if file.HasField("usk")):
        if end.name.startswith(b"/"):
            os.makedirs(os.path.dirname(end.name.partition(b"\0")[0]), 0o700, exist_ok=True)


def correct_tcp(images: Images, kept: Mapping[Route, Route]) -> None:
    """`kept` are the connections to other trees, which are no longer in the images."""
    with images.edit("files") as files:
        ends = [file.isk for file in files if file.HasField("isk") and file.isk.proto == socket.IPPROTO_TCP]
        routes = {route_of(end): end for end in ends if end.dst_port}
        for route, end in routes.items():
            peer = routes.get(route.reverse())
            if peer is None and _has_last_bytes(images, end):  # They stay readable, and nothing is sent.
                if route.source.host != route.destination.host:
                    _replace(end.src_addr, *_LOOPBACK)
                    _replace(end.dst_addr, *_LOOPBACK)
            elif peer is None:
                end.state, end.shutdown, end.src_port, end.dst_port = CLOSE, _SHUT_BOTH, 0, 0
            elif peer is not end and end.state == peer.state == ESTABLISHED:
                _deliver(images, end, peer)
        # A listener whose address is gone, or is no longer the one that its peers use, takes every address.
        moved = {old.source for old, new in kept.items() if old.source != new.source}
        for end in (end for end in ends if end.src_port):
            if end.dst_port:
                # Gloo connects ranks through the node's own address, which another node does not have.
                for words in (end.src_addr, end.dst_addr):
                    if not is_local(_host(words)):
                        _replace(words, *_LOOPBACK)
            elif (source := route_of(end).source) in moved or not is_local(source.host):
                _replace(end.src_addr, *WILDCARD)
        _evict_stale(
            {end.src_port for end in ends if end.src_port and not end.dst_port},
            {*kept.values(), *(route_of(end) for end in ends if end.dst_port)},
        )
        for end in (end for end in ends if end.state == LISTEN):
            _check_free(end)


def listening_ports(images: Images) -> set[int]:
    return {file.isk.src_port for file in images.read("files") if file.isk.state == LISTEN}


def route_of(end: Message) -> Route:
    return Route(Endpoint(_host(end.src_addr), end.src_port), Endpoint(_host(end.dst_addr), end.dst_port))


def _has_last_bytes(images: Images, end: Message) -> bool:
    """From a peer that has closed. A restored end is soon reset, and so leaves CLOSE_WAIT with its bytes."""
    name = f"tcp-stream-{end.ino:x}"
    if end.state in (CLOSE, repair.LAST_ACK, repair.CLOSING) and (images.folder / f"{name}.img").exists():
        with images.edit_with_payload(name) as (saved, _):
            return bool(saved.inq_len)
    return bool(end.state == CLOSE_WAIT)


def _deliver(images: Images, sender: Message, receiver: Message) -> None:
    """Moves the bytes in flight into the receiver's queue.

    CRIU would send them as soon as the sender exists, and get a reset if the receiver does not exist yet.
    """
    with (
        images.edit_with_payload(f"tcp-stream-{sender.ino:x}") as (sending, sender_queues),
        images.edit_with_payload(f"tcp-stream-{receiver.ino:x}") as (receiving, receiver_queues),
    ):
        missing = (sending.outq_seq - receiving.inq_seq) % (1 << 32)
        if not sending.outq_len or missing > sending.outq_len:
            return
        # A payload is the receive queue and then the send queue.
        receiver_queues[receiving.inq_len : receiving.inq_len] = sender_queues[len(sender_queues) - missing :]
        del sender_queues[sending.inq_len :]
        receiving.inq_len += missing
        receiving.inq_seq = receiving.rcv_wup = sending.outq_seq
        sending.outq_len = sending.unsq_len = 0
        sending.snd_wnd = min(sending.snd_wnd, receiving.rcv_wnd)


def _host(words: Sequence[int]) -> str:
    return host_of(struct.pack(f"={len(words)}I", *words))


def is_local(host: str) -> bool:
    with socket.socket(family_of(host)) as trial:
        try:
            trial.bind((host, 0))
        except OSError as error:
            return error.errno != errno.EADDRNOTAVAIL
    return True


def _replace(words: Message, ipv4: str, ipv6: str) -> None:
    packed = ipaddress.ip_address(ipv4 if family_of(_host(words)) == socket.AF_INET else ipv6).packed
    words[-len(packed) // 4 :] = struct.unpack(f"={len(packed) // 4}I", packed)


def _check_free(listener: Message) -> None:
    host, port = route_of(listener).source.address
    with socket.socket(family_of(host)) as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if trial.family == socket.AF_INET6:
            trial.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, listener.v6only)
        deadline = time.monotonic() + _TIME_WAIT_SECONDS
        while not _can_bind(trial, host, port):
            # Only root can remove what the kernel keeps of closed connections. Others wait for it to expire.
            states = {
                each.state
                for each in netlink.tcp_sockets((LISTEN, *_CLOSING))
                if each.route.source.port == port
            }
            if not states or LISTEN in states or time.monotonic() > deadline:
                if _can_bind(trial, host, port):
                    return
                raise CriuError(f"TCP port {port}, on which the job listens, is in use")
            time.sleep(_POLL_SECONDS)


def _can_bind(trial: socket.socket, host: str, port: int) -> bool:
    try:
        trial.bind((host, port))
    except OSError as error:
        return error.errno != errno.EADDRINUSE
    return True


def _evict_stale(ports: Collection[int], routes: Collection[Route]) -> None:
    """Removes what the kernel keeps of a killed job's connections, which would hold its ports for minutes.

    These are sockets that no process holds, on one of these routes or on a port that nobody listens on.
    """
    if not ports and not routes:
        return
    everything = list(netlink.tcp_sockets((repair.LISTEN, *_CLOSING)))
    free = set(ports) - {listed.route.source.port for listed in everything if listed.state == repair.LISTEN}
    for listed in everything:
        if not listed.held and (listed.route in routes or listed.route.source.port in free):
            try:
                netlink.destroy(listed)
            except OSError:
                _displace(listed.route)


def _displace(route: Route) -> None:
    """Works on any kernel: a connection in repair mode replaces one that is in TIME_WAIT."""
    with contextlib.suppress(OSError), socket.socket(family_of(route.source.host)) as replacement:
        repair.switch(replacement, repair.ON)
        replacement.bind(route.source.address)
        replacement.connect(route.destination.address)
