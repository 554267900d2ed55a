"""Connections: those within the tree survive, and those that leave it come back closed."""

import contextlib
import errno
import ipaddress
import os
import socket
import stat
import struct
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from mulligan.criu import outside
from mulligan.criu.errors import CriuError
from mulligan.criu.images import Images, Message
from mulligan.criu.manifest import Shared
from mulligan.criu.tree import Held

_TCP_REPAIR = 19
_ESTABLISHED, _FIN_WAIT2, _TIME_WAIT, _CLOSE, _CLOSE_WAIT, _LISTEN = 1, 5, 6, 7, 8, 10
_SHUT_BOTH = 3
_UNIX_EXTERN = 1

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


class Live:
    """The sockets of a frozen tree.

    CRIU reads a connection in repair mode, in which it is of no use, and would leave it so if it were killed.
    """

    def __init__(self, descriptors: Iterable[Held]) -> None:
        self.externals: list[str] = []
        self._connections: list[tuple[Held, int]] = []
        for held in {held.inode: held for held in descriptors if stat.S_ISSOCK(held.status.st_mode)}.values():
            with _borrow(held) as end:
                if end.family == socket.AF_UNIX:
                    # CRIU heeds this only if it finds that the peer is not in the tree.
                    self.externals.append(f"unix[{held.status.st_ino}]")
                elif end.proto == socket.IPPROTO_TCP and not _option(end, socket.SO_ACCEPTCONN):
                    self._connections.append((held, _option(end, socket.SO_REUSEADDR)))

    def end_repair(self) -> None:
        for held, reuse in self._connections:
            with contextlib.suppress(OSError), _borrow(held) as end:
                if end.getsockopt(socket.IPPROTO_TCP, _TCP_REPAIR):
                    end.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR, 0)
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)


@contextlib.contextmanager
def _borrow(held: Held) -> Iterator[socket.SocketType]:
    with contextlib.closing(socket.SocketType(fileno=held.duplicate())) as end:
        yield end


def _option(end: socket.SocketType, option: int) -> int:
    return end.getsockopt(socket.SOL_SOCKET, option)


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
        for pid, fd, file_id in outside.holders(images, cut):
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


def correct_tcp(images: Images) -> None:
    with images.edit("files") as files:
        ends = [file.isk for file in files if file.HasField("isk") and file.isk.proto == socket.IPPROTO_TCP]
        routes = {(_source(end), _destination(end)): end for end in ends if end.dst_port}
        for (source, destination), end in routes.items():
            peer = routes.get((destination, source))
            if peer is None and not _only_drains(end):
                end.state, end.shutdown, end.src_port, end.dst_port = _CLOSE, _SHUT_BOTH, 0, 0
            elif peer is not None and peer is not end and end.state == peer.state == _ESTABLISHED:
                _deliver(images, end, peer)
        for end in (end for end in ends if end.src_port):
            _move_to_this_host(end.src_addr)
            if end.dst_port:
                _move_to_this_host(end.dst_addr)
        _evict_time_wait({end.src_port for end in ends if end.src_port})
        for end in (end for end in ends if end.state == _LISTEN):
            _check_free(end)


def _deliver(images: Images, sender: Message, receiver: Message) -> None:
    """Move what is on its way into the receiver's queue.

    CRIU would send it as soon as the sender exists, and get a reset if the receiver does not exist yet.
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


def _only_drains(end: Message) -> bool:
    """Its peer on this host has finished, and what that sent may still be unread."""
    return bool(end.state == _CLOSE_WAIT and _source(end)[0] == _destination(end)[0])


def _source(end: Message) -> tuple[Address, int]:
    return _address(end.src_addr), end.src_port


def _destination(end: Message) -> tuple[Address, int]:
    return _address(end.dst_addr), end.dst_port


def _address(words: Sequence[int]) -> Address:
    """The two ends of one connection may be of different families, so IPv4 within IPv6 is unwrapped."""
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return getattr(address, "ipv4_mapped", None) or address


def _socket_for(address: Address) -> socket.socket:
    return socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6)


def _move_to_this_host(words: Message) -> None:
    """Gloo connects ranks through the host's own address, which another host does not have."""
    address = _address(words)
    with _socket_for(address) as trial:
        try:
            trial.bind((str(address), 0))
        except OSError as error:
            if error.errno == errno.EADDRNOTAVAIL:
                packed = ipaddress.ip_address("127.0.0.1" if address.version == 4 else "::1").packed
                words[-len(packed) // 4 :] = struct.unpack(f"={len(packed) // 4}I", packed)


def _evict_time_wait(ports: Collection[int]) -> None:
    """What is left of the job's last run would keep its ports for a minute.

    A connection in repair mode takes the place of such a remnant, and sends nothing when it opens or closes.
    """
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if ports else ()):
        for line in table.read_text().splitlines()[1:]:
            _, local, remote, state, *_ = line.split()
            if int(state, 16) in (_FIN_WAIT2, _TIME_WAIT) and int(local[-4:], 16) in ports:
                (source, source_port), (destination, port) = _listed(local), _listed(remote)
                with contextlib.suppress(OSError), _socket_for(source) as usurper:
                    usurper.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR, 1)
                    usurper.bind((str(source), source_port))
                    usurper.connect((str(destination), port))


def _listed(text: str) -> tuple[Address, int]:
    digits, port = text.split(":")
    return _address([int(digits[at : at + 8], 16) for at in range(0, len(digits), 8)]), int(port, 16)


def _check_free(listener: Message) -> None:
    address, port = _source(listener)
    with _socket_for(address) as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if address.version == 6:
            trial.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, listener.v6only)
        try:
            trial.bind((str(address), port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise CriuError(f"TCP port {port}, on which the job listens, is in use") from None
