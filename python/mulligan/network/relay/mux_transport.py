"""Moves a link's frames over one lane of a trunk, for as long as that lasts."""

import asyncio
import functools

from mulligan.network import streams
from mulligan.network.relay.mux import MuxStream
from mulligan.network.session import Link


class MuxTransport:
    def __init__(self, link: Link, mux_stream: MuxStream, peer_received: int) -> None:
        """Attaches itself to the link. The greeting has been read. Nothing is sent before the next turn."""
        self._link, self._mux_stream = link, mux_stream
        self._is_due = False
        mux_stream.on_frame = functools.partial(link.receive, self)
        mux_stream.on_closed = functools.partial(link.detach, self)
        link.attach(self, peer_received)
        self.wake()

    def wake(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._mux_stream.before_next_batch(self._write)

    def drop(self) -> None:
        self._mux_stream.close()
        self._link.detach(self)

    def linger(self) -> None:
        asyncio.get_running_loop().call_later(streams.LINGER_SECONDS, self.drop)

    def _write(self) -> None:
        self._is_due = False
        link, mux_stream = self._link, self._mux_stream
        while mux_stream.is_open and (frame := link.take_frame()) is not None:
            mux_stream.send(frame)
        if link.is_finished:
            self.drop()
