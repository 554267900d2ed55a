"""Restores the connections to other nodes, and redirects new ones to listeners that have moved.

CRIU makes a blank socket for each connection, and we connect it. A socket that CRIU restored itself would
receive packets at once, when the other nodes may still be running the job's old processes.
"""

import os
import socket
import struct
import tempfile
from collections.abc import Mapping
from pathlib import Path

from mulligan.criu import external_fds, sockets
from mulligan.criu.errors import os_errors
from mulligan.criu.images import Images, Message
from mulligan.criu.tcp import repair
from mulligan.criu.tcp.rst_filter import RstFilter
from mulligan.criu.tcp.socket_scan import Place
from mulligan.errors import CriuError
from mulligan.protocol.routes import Endpoint, Route, packed

_SHUT_READ = 1

_REDIRECTS = "redirects"  # the file that proxy/shim/redirects.c reads
_ENTRY = struct.Struct("!16s16sH")


class Reconnection:
    def __init__(self, images: Images, routes: Mapping[Route, Route]) -> None:
        """Takes these connections out of the images."""
        self._streams: dict[int, tuple[repair.Stream, Route]] = {}
        self._filters: list[RstFilter] = []
        missing, listeners = set(routes), set()
        with images.edit("files") as files:
            for end in (file.isk for file in files if routes and file.isk.proto == socket.IPPROTO_TCP):
                if end.state == repair.LISTEN:
                    listeners.add(end.id)
                elif end.state != repair.CLOSE and (old := sockets.route_of(end)) in routes:
                    missing.discard(old)
                    self._streams[end.id] = (_stream(images, end), routes[old])
                    end.state, end.src_port, end.dst_port = repair.CLOSE, 0, 0
                    end.ClearField("shutdown")
        if missing:
            raise CriuError(f"the dump has no connection {min(missing)}")
        holders = external_fds.holders(images, {*self._streams, *listeners}) if routes else ()
        self._places = {file_id: (pid, fd) for pid, fd, file_id in holders}

    def connect(self, pids: Mapping[int, int]) -> None:
        """`pids` maps the images' pids to ours. The sockets do not send or receive yet."""
        for file_id, (pid, fd) in self._places.items():
            self._filters.append(rst_filter := RstFilter(Place(pids[pid], fd)))
            if file_id in self._streams:
                rst_filter.connect(*self._streams.pop(file_id))
            else:
                rst_filter.drop_all()

    def release(self) -> None:
        for rst_filter in self._filters:
            rst_filter.lift()


def _stream(images: Images, end: Message) -> repair.Stream:
    with images.edit_with_payload(f"tcp-stream-{end.ino:x}") as (saved, queues):
        if end.state not in repair.STEADY or saved.outq_len:
            raise CriuError(f"the connection {sockets.route_of(end)} had not settled when it was saved")
    return repair.Stream(
        sent=saved.outq_seq,
        received=saved.inq_seq,
        unread=bytes(queues),
        options=saved.opt_mask,
        send_scale=saved.snd_wscale,
        receive_scale=saved.rcv_wscale,
        mss=saved.mss_clamp,
        timestamp=saved.timestamp,
        windows=(saved.snd_wl1, saved.snd_wnd, saved.max_window, saved.rcv_wnd, saved.rcv_wup),
        sent_end=end.state == repair.FIN_WAIT2,
        received_end=end.state == repair.CLOSE_WAIT or bool(end.shutdown & _SHUT_READ),
    )


def redirect(folder: Path, table: Mapping[Endpoint, str]) -> None:
    """From now on, the job in that folder reaches each endpoint's port at the given address instead.

    The table replaces the last one, and a connection is redirected only once. So after a second move, every
    address that the listener has had must lead to the newest.
    """
    try:
        entries = [
            _ENTRY.pack(packed(old.host, socket.AF_INET6), packed(new, socket.AF_INET6), old.port)
            for old, new in table.items()
        ]
    except ValueError as error:
        raise CriuError(f"cannot redirect connections: {error}") from None
    with os_errors():
        if not entries:
            (folder / _REDIRECTS).unlink(missing_ok=True)
            return
        with tempfile.TemporaryDirectory(prefix=f".{_REDIRECTS}-", dir=folder) as aside:
            Path(aside, _REDIRECTS).write_bytes(b"".join(entries))
            os.replace(Path(aside, _REDIRECTS), folder / _REDIRECTS)
