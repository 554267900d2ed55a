"""Reads the state of a TCP connection, and writes it into a socket, with the kernel's repair mode.

In that mode a socket sends nothing when it connects, disconnects or closes. It still answers what arrives.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import select
import socket
import struct
import termios
from collections.abc import Iterator
from dataclasses import dataclass

from mulligan.host import linux
from mulligan.protocol.routes import Endpoint, Route, family_of, host_of, packed

ESTABLISHED, SYN_SENT, SYN_RECV, FIN_WAIT1, FIN_WAIT2, TIME_WAIT = range(1, 7)
CLOSE, CLOSE_WAIT, LAST_ACK, LISTEN, CLOSING = range(7, 12)
# In these states a connection expects no reply, unless it has bytes to send.
STEADY = (ESTABLISHED, FIN_WAIT2, CLOSE_WAIT)

TCP_REPAIR, _QUEUE, _QUEUE_SEQ, _OPTIONS, _TIMESTAMP, _WINDOW = 19, 20, 21, 22, 24, 29
ON, OFF, OFF_WITHOUT_PROBE = 1, 0, -1
_NO_QUEUE, _RECEIVE_QUEUE, _SEND_QUEUE = range(3)
_HAS_TIMESTAMPS, _HAS_SACK, _HAS_SCALES = 1, 2, 4
_OPTION_MSS, _OPTION_SCALES, _OPTION_SACK, _OPTION_TIMESTAMPS = 2, 3, 4, 8
_SO_PEERNAME, _SO_RCVBUFFORCE, _SO_BUF_LOCK = 28, 33, 72
SIOCOUTQNSD = 0x894B  # counts the bytes that have not been sent yet
_LARGEST_MSS = 32767
_LARGEST_BUFFER = (1 << 30) - 1
_WORD = struct.Struct("=I")
_WINDOWS = struct.Struct("=5I")

Socket = socket.SocketType


@dataclass(frozen=True)
class Stream:
    """One end of a connection that has no unacknowledged bytes."""

    sent: int
    received: int
    """These two are the next sequence numbers."""
    unread: bytes
    options: int
    send_scale: int
    receive_scale: int
    mss: int
    timestamp: int
    windows: tuple[int, ...]
    """The fields of a `tcp_repair_window`."""
    sent_end: bool
    received_end: bool


def state(end: Socket) -> int:
    return end.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0]


def is_settled(end: Socket) -> bool:
    return state(end) in STEADY and not count(end, termios.TIOCOUTQ)


def has_received_end(end: Socket) -> bool:
    return bool(linux.poll(end.fileno(), select.POLLRDHUP, 0) & select.POLLRDHUP)


def source(end: Socket) -> Endpoint:
    host, port, *_ = end.getsockname()
    return Endpoint(host_of(socket.inet_pton(end.family, host)), port)


def route(end: Socket) -> Route:
    # Unlike getpeername(), this answers during the handshake.
    layout = struct.Struct("!2xH4s8x" if end.family == socket.AF_INET else "!2xH4x16s4x")
    port, address = layout.unpack(end.getsockopt(socket.SOL_SOCKET, _SO_PEERNAME, layout.size))
    return Route(source(end), Endpoint(host_of(address), port))


def switch(end: Socket, mode: int) -> None:
    """Turns repair mode on or off, which overwrites SO_REUSEADDR."""
    end.setsockopt(socket.IPPROTO_TCP, TCP_REPAIR, mode)


def read(end: Socket) -> Stream:
    """It must be in repair mode and settled, and nothing may arrive."""
    info = end.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 8)
    with _queue(end, _SEND_QUEUE):
        sent = _get(end, _QUEUE_SEQ)
    with _queue(end, _RECEIVE_QUEUE):
        received, size = _get(end, _QUEUE_SEQ), count(end, termios.FIONREAD)
        unread = end.recv(size, socket.MSG_PEEK | socket.MSG_DONTWAIT) if size else b""
    if len(unread) != size:
        raise OSError(errno.EIO, "its unread bytes cannot be copied")
    return Stream(
        sent,
        received,
        unread,
        options=info[5],
        send_scale=info[6] & 0xF,
        receive_scale=info[6] >> 4,
        mss=_get(end, socket.TCP_MAXSEG),
        timestamp=_get(end, _TIMESTAMP),
        windows=_WINDOWS.unpack(end.getsockopt(socket.IPPROTO_TCP, _WINDOW, _WINDOWS.size)),
        sent_end=info[0] == FIN_WAIT2,
        received_end=has_received_end(end),
    )


def write(end: Socket, stream: Stream, new: Route) -> None:
    """It must be in repair mode, and forgets the connection that it had.

    The caller has to shut it down for writing if the stream had sent its end. That sends the FIN again.
    """
    _disconnect(end)
    with _queue(end, _SEND_QUEUE):
        _set(end, _QUEUE_SEQ, stream.sent - stream.sent_end)
    with _queue(end, _RECEIVE_QUEUE):
        _set(end, _QUEUE_SEQ, stream.received - len(stream.unread))
    # The size of its segments is fixed as it connects, and would be the smallest.
    _set(end, socket.TCP_MAXSEG, min(stream.mss, _LARGEST_MSS))
    _connect(end, new)
    _set(end, socket.TCP_MAXSEG, 0)

    options = [_OPTION_MSS, stream.mss]
    if stream.options & _HAS_SACK:
        options += [_OPTION_SACK, 0]
    if stream.options & _HAS_SCALES:
        options += [_OPTION_SCALES, stream.send_scale | stream.receive_scale << 16]
    if stream.options & _HAS_TIMESTAMPS:
        options += [_OPTION_TIMESTAMPS, 0]
        _set(end, _TIMESTAMP, stream.timestamp)
    end.setsockopt(socket.IPPROTO_TCP, _OPTIONS, b"".join(map(_WORD.pack, options)))

    if unread := memoryview(stream.unread):
        with _queue(end, _RECEIVE_QUEUE), _room_to_receive(end):
            while unread:
                unread = unread[end.send(unread[: 1 << 16], socket.MSG_DONTWAIT) :]
    end.setsockopt(socket.IPPROTO_TCP, _WINDOW, _WINDOWS.pack(*stream.windows))
    if stream.received_end:
        end.shutdown(socket.SHUT_RD)


def _disconnect(end: Socket) -> None:
    nowhere = struct.pack("=H14x", socket.AF_UNSPEC)
    if ctypes.CDLL(None, use_errno=True).connect(end.fileno(), nowhere, len(nowhere)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _connect(end: Socket, new: Route) -> None:
    if end.family == socket.AF_INET and family_of(new.destination.host) != socket.AF_INET:
        raise OSError(errno.EAFNOSUPPORT, "its socket knows only IPv4")
    own, other = (
        socket.inet_ntop(end.family, packed(at.host, end.family)) for at in (new.source, new.destination)
    )
    # A socket that is bound to an address keeps it for life, and a later move may need another.
    with socket.socket(family_of(new.destination.host), socket.SOCK_DGRAM) as trial:
        with contextlib.suppress(OSError):
            trial.connect(new.destination.address)
        natural = source(trial).host == new.source.host
    try:
        end.bind(("" if natural else own, new.source.port))
    except OSError as error:
        if error.errno != errno.EINVAL:  # It is bound already.
            raise
    end.connect((other, new.destination.port))
    if route(end) != new:
        raise OSError(errno.EADDRNOTAVAIL, f"its socket is bound to {source(end)}")


@contextlib.contextmanager
def _queue(end: Socket, queue: int) -> Iterator[None]:
    _set(end, _QUEUE, queue)
    try:
        yield
    finally:
        _set(end, _QUEUE, _NO_QUEUE)


@contextlib.contextmanager
def _room_to_receive(end: Socket) -> Iterator[None]:
    """The same bytes may take more memory than they did."""
    with contextlib.ExitStack() as stack:
        # Setting the size turns off autotuning, which Linux 5.15 and later can turn on again.
        with contextlib.suppress(OSError):
            locks = end.getsockopt(socket.SOL_SOCKET, _SO_BUF_LOCK)
            stack.callback(end.setsockopt, socket.SOL_SOCKET, _SO_BUF_LOCK, locks)
        size = end.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
        stack.callback(end.setsockopt, socket.SOL_SOCKET, _SO_RCVBUFFORCE, size // 2)
        end.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _LARGEST_BUFFER)
        yield


def _get(end: Socket, option: int) -> int:
    return end.getsockopt(socket.IPPROTO_TCP, option) % (1 << 32)


def _set(end: Socket, option: int, value: int) -> None:
    end.setsockopt(socket.IPPROTO_TCP, option, _WORD.pack(value % (1 << 32)))


def count(end: Socket, request: int) -> int:
    return int(_WORD.unpack(fcntl.ioctl(end, request, bytes(_WORD.size)))[0])
