"""Forwards dialers' streams over one trunk. It reads no frame, so nothing is lost with it."""

import asyncio
import collections
import contextlib

from mulligan.network import streams
from mulligan.network.credentials import Credentials
from mulligan.network.relay.mux import MuxStream
from mulligan.network.relay.mux_connection import MuxConnection
from mulligan.network.routes import Route
from mulligan.network.session import FRAME_BYTES

# Dialers that answer one broadcast are heard one by one. Without a pause each would get a batch of its own.
_PACE_SECONDS = 0.004
# A dialer may be told of its relay before the relay is.
_EARLY_SECONDS = 2.0
_BACKLOG_BYTES = 2 * FRAME_BYTES


class Relay:
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials
        self._address: str | None = None
        self._is_told = asyncio.Event()
        self._connection: MuxConnection | None = None

    def lead_to(self, address: str | None) -> None:
        """Drops the streams to any other server."""
        if address is not None:
            Route(self._credentials, address)  # A bad address is the caller's to hear of.
        if address != self._address and self._connection is not None:
            self._connection.close()
        self._address = address
        self._is_told.set()

    async def forward(self, call: streams.Call, host: str) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._is_told.wait(), _EARLY_SECONDS)
        if self._address is None:
            return
        if self._connection is None or self._connection.is_over:
            self._connection = MuxConnection(self._credentials, self._address, pace=_PACE_SECONDS)
        connection = self._connection
        if await connection.connect():
            with contextlib.closing(connection.open(host)) as mux_stream:
                await _Branch(call, connection, mux_stream).run()


class _Branch:
    """One dialer's stream, joined to its lane."""

    def __init__(self, call: streams.Call, connection: MuxConnection, mux_stream: MuxStream) -> None:
        self._call, self._connection, self._mux_stream = call, connection, mux_stream
        # The first beat tells the dialer that the trunk is up, and that it may leave the stream it has.
        self._backlog, self._backlog_bytes = collections.deque([streams.BEAT]), 0
        self._has_news = asyncio.Event()
        mux_stream.on_frame, mux_stream.on_closed = self._queue, self._has_news.set

    async def run(self) -> None:
        await streams.race(self._read(), self._write(), self._beat())

    def _queue(self, frame: bytes) -> None:
        self._backlog.append(frame)
        self._backlog_bytes += len(frame)
        if self._backlog_bytes > _BACKLOG_BYTES:  # The trunk cannot wait for one dialer.
            self._backlog.clear()
            self._mux_stream.close()
        self._has_news.set()

    async def _read(self) -> None:
        with contextlib.suppress(*streams.BROKEN):
            while isinstance(frame := await self._call.read(), bytes):
                self._mux_stream.send(frame)
                await self._connection.drain()

    async def _write(self) -> None:
        with contextlib.suppress(*streams.BROKEN):
            while self._backlog or self._mux_stream.is_open:
                if self._backlog:
                    frame = self._backlog.popleft()
                    self._backlog_bytes -= len(frame)
                    await self._call.write(frame)
                else:
                    self._has_news.clear()
                    await self._has_news.wait()

    async def _beat(self) -> None:
        while self._mux_stream.is_open:
            await asyncio.sleep(streams.BEAT_SECONDS)
            if not self._backlog:
                self._queue(streams.BEAT)
        await asyncio.sleep(streams.LINGER_SECONDS)


class RelayedCall:
    """A dialer's stream to a relay, without the beats. It ends when those do."""

    def __init__(self, call: streams.Call) -> None:
        self._call = call
        self.write = call.write

    async def is_ready(self) -> bool:
        return await self._read() == streams.BEAT

    async def read(self) -> object:
        while (data := await self._read()) == streams.BEAT:
            pass
        return data

    async def _read(self) -> object:
        read = asyncio.ensure_future(self._read_or_end())
        try:
            # In steps, so that a pause of this process is not held against the relay.
            for _ in range(round(streams.SILENCE_SECONDS / streams.BEAT_SECONDS)):
                await asyncio.wait([read], timeout=streams.BEAT_SECONDS)
                if read.done():
                    return None if read.cancelled() else read.result()
            return None
        finally:
            read.cancel()

    async def _read_or_end(self) -> object:
        with contextlib.suppress(*streams.BROKEN):
            return await self._call.read()
        return None
