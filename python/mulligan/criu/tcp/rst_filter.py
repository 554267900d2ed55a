"""Drops TCP resets, to keep a connection alive while the process at its other end does not exist."""

import contextlib
import ctypes
import socket
import struct
from collections.abc import Iterator, Sequence

from mulligan.criu.tcp import repair
from mulligan.criu.tcp.socket_scan import Place
from mulligan.errors import CriuError
from mulligan.protocol.routes import Route, family_of

_SO_ATTACH_FILTER, _SO_DETACH_FILTER = 26, 27
# Classic BPF, which sees a segment from its TCP header on.
_LOAD_BYTE, _JUMP_IF_ANY, _RETURN = 0x30, 0x45, 0x06
_FLAGS, _RST = 13, 0x04
_DROP, _ACCEPT = (_RETURN, 0, 0, 0), (_RETURN, 0, 0, 0xFFFFFFFF)
_DROP_ALL = (_DROP,)
_DROP_RESETS = ((_LOAD_BYTE, 0, 0, _FLAGS), (_JUMP_IF_ANY, 0, 1, _RST), _DROP, _ACCEPT)


class RstFilter:
    """For one socket of a stopped tree. The socket receives no reset until the filter is lifted."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._owes_end = False
        with place.borrow() as end:
            self._flags = {
                option: end.getsockopt(socket.SOL_SOCKET, option)
                for option in (socket.SO_KEEPALIVE, socket.SO_REUSEADDR)
            }
            _filter(end, _DROP_RESETS)
            end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0)  # The connection would time out.

    def drop_all(self) -> None:
        with self._place.borrow() as end:
            _filter(end, _DROP_ALL)

    def connect(self, stream: repair.Stream, route: Route) -> None:
        """The socket still receives nothing, and sends nothing even if it is closed.

        The job's old processes may still use the same ports, with sequence numbers that could be accepted.
        """
        with _named(route), self._place.borrow() as end:
            _filter(end, _DROP_ALL)
            repair.switch(end, repair.ON)
            repair.write(end, stream, route)
            self._owes_end = stream.sent_end

    def retarget(self, old: Route, new: Route) -> None:
        """After an error the connection is as it was."""
        with _named(new), self._place.borrow() as end, contextlib.ExitStack() as stack:
            # The kernel does not take back its choice of IPv4, even in a socket that knows both.
            if (family_of(old.source.host), family_of(new.source.host)) == (socket.AF_INET, socket.AF_INET6):
                raise CriuError(f"the connection {old} cannot change to IPv6")
            _filter(end, _DROP_ALL)
            stack.callback(_filter, end, _DROP_RESETS)
            if not repair.is_settled(end):
                raise CriuError(f"the connection {old} has not settled")
            repair.switch(end, repair.ON)
            stack.callback(repair.switch, end, repair.OFF_WITHOUT_PROBE)
            stream = repair.read(end)
            self._owes_end |= stream.sent_end
            try:
                repair.write(end, stream, new)
            except OSError:
                repair.write(end, stream, old)
                raise

    def lift(self) -> None:
        with self._place.borrow() as end:
            end.setsockopt(socket.SOL_SOCKET, _SO_DETACH_FILTER, 0)
            if repair.state(end) in repair.STEADY:
                # This sends a window probe. The answer repeats a window or a true reset that was dropped.
                repair.switch(end, repair.ON)
                repair.switch(end, repair.OFF)
                if self._owes_end:
                    end.shutdown(socket.SHUT_WR)
            for option, value in self._flags.items():
                end.setsockopt(socket.SOL_SOCKET, option, value)


def _filter(end: repair.Socket, program: Sequence[Sequence[int]]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    end.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, header)


@contextlib.contextmanager
def _named(route: Route) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CriuError(f"cannot make the connection {route}: {error.strerror}") from error
