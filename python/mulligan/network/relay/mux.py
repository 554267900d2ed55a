"""What both ends of a trunk do: move the frames of many lanes over one gRPC stream, in batches."""

import asyncio
import collections
import contextlib
from collections.abc import Callable

from google.protobuf.message import DecodeError

from mulligan.network import streams
from mulligan.network.session import FRAME_BYTES
from mulligan.protocol.wire import Malformed
from mulligan.rpc.link_pb2 import Batch

_FULL_BYTES = 8 << 20
"""A batch of this size takes no further frame."""
BATCH_BYTES = FRAME_BYTES + 2 * _FULL_BYTES
_FRAME_OVERHEAD = 16
_END = b""


class MuxStream:
    """One stream's place on a trunk. Set its handlers before the loop's next turn."""

    def __init__(self, end: "MuxEnd", number: int, host: str) -> None:
        self.on_frame: Callable[[bytes], None] = lambda frame: None
        self.on_closed: Callable[[], None] = lambda: None
        """Called once, when anything but this side's `close` ends the lane."""
        self.host = host
        """The dialer's."""
        self.is_open = True
        self._end, self._number = end, number

    def send(self, frame: bytes) -> None:
        """Never blocks. After the lane's end it does nothing."""
        if len(frame) > FRAME_BYTES:
            self._end.lose(self._number)
        elif frame and self.is_open:
            self._end.queue(self._number, frame)

    def close(self) -> None:
        """What was sent still goes out."""
        if self.is_open:
            self._end.release(self._number)

    def before_next_batch(self, send: Callable[[], None]) -> None:
        """Calls `send` once, as late as it can, so that all that is said until then can share a frame."""
        self._end.due.append(send)
        self._end.wake()


class MuxEnd:
    def __init__(
        self, on_mux_stream: Callable[[MuxStream], None] | None, patience: float, pace: float = 0.0
    ) -> None:
        """Only the server's end has `on_mux_stream`. See `MuxConnection` for the others."""
        self._on_mux_stream, self._patience, self._pace = on_mux_stream, patience, pace
        self._loop = asyncio.get_running_loop()
        self._mux_streams: dict[int, MuxStream] = {}
        self._last_number = 0

        self.due: list[Callable[[], None]] = []
        self._opened: dict[int, str] = {}
        self._outbox: collections.deque[tuple[int, bytes]] = collections.deque()
        self._idle: asyncio.Future[None] | None = None
        self.has_room = asyncio.Event()
        """Clear while more waits than a batch can take."""
        self.has_room.set()

        self.is_settled = asyncio.Event()
        """The other end has been heard, or never will be."""
        self.is_over = self._is_finishing = False
        self._owes_beat = True
        self._silent_beats = 0

    def open(self, host: str) -> MuxStream:
        self._last_number = number = self._last_number + 1
        mux_stream = MuxStream(self, number, host)
        if self.is_over:
            mux_stream.is_open = False
            self._loop.call_soon(lambda: mux_stream.on_closed())
        else:
            self._mux_streams[number], self._opened[number] = mux_stream, host
            self.wake()
        return mux_stream

    async def run(self, call: streams.Call) -> None:
        try:
            await streams.race(self._read(call), self._write(call), self._watch())
        finally:
            self.end()

    def finish(self) -> None:
        """Ends the trunk once it has no lanes left."""
        self._is_finishing = True
        self.wake()

    def end(self) -> None:
        self.is_over = True
        for number in list(self._mux_streams):
            self.lose(number)
        self._outbox.clear()
        self.is_settled.set()
        self.has_room.set()

    # For lanes.

    def queue(self, number: int, frame: bytes) -> None:
        self._outbox.append((number, frame))
        if self._idle is not None:
            self.wake()

    def wake(self) -> None:
        if (idle := self._idle) is not None:
            self._idle = None
            if not idle.done():
                idle.set_result(None)

    def release(self, number: int) -> None:
        self._mux_streams.pop(number).is_open = False
        self.queue(number, _END)

    def lose(self, number: int) -> None:
        if mux_stream := self._mux_streams.get(number):
            self.release(number)
            try:
                mux_stream.on_closed()
            except Exception as error:
                self._report(error)

    async def _read(self, call: streams.Call) -> None:
        with contextlib.suppress(Malformed, *streams.BROKEN):
            while isinstance(data := await call.read(), bytes):
                self._silent_beats = 0
                self.is_settled.set()
                self._receive(_parse(data))

    def _receive(self, batch: Batch) -> None:
        mux_streams = self._mux_streams
        for number, host in batch.opened.items():
            if self._on_mux_stream is None or number in mux_streams:
                raise Malformed("a batch opens a lane that it may not")
            mux_streams[number] = MuxStream(self, number, host)
            self._on_mux_stream(mux_streams[number])
        for number, frame in zip(batch.lanes[:], batch.frames[:], strict=True):
            if (mux_stream := mux_streams.get(number)) is None:
                continue  # This end has closed it, and the other did not know yet.
            if not frame:
                self.lose(number)
                continue
            try:
                mux_stream.on_frame(frame)
            except Exception as error:
                self._report(error)
                self.lose(number)

    async def _write(self, call: streams.Call) -> None:
        with contextlib.suppress(*streams.BROKEN):
            while True:
                due, self.due = self.due, []
                for send in due:
                    send()
                if self._outbox or self._opened or self._owes_beat:
                    await call.write(self._take_batch())
                    if self._pace and self.has_room.is_set():
                        await asyncio.sleep(self._pace)
                elif self._is_finishing and not self._mux_streams:
                    return
                elif not self.due:
                    self._idle = self._loop.create_future()
                    await self._idle

    def _take_batch(self) -> bytes:
        numbers, frames, size, outbox = [], [], 0, self._outbox
        while outbox and size < _FULL_BYTES:
            number, frame = outbox.popleft()
            numbers.append(number)
            frames.append(frame)
            size += len(frame) + _FRAME_OVERHEAD
        if outbox:
            self.has_room.clear()
        else:
            self.has_room.set()
        opened, self._opened, self._owes_beat = self._opened, {}, False
        return Batch(opened=opened, lanes=numbers, frames=frames).SerializeToString()

    async def _watch(self) -> None:
        # Beats are counted, and not time, so that a pause of this process is not held against the other.
        while self._silent_beats * streams.BEAT_SECONDS < self._patience:
            self._silent_beats += 1
            await asyncio.sleep(streams.BEAT_SECONDS)
            self._owes_beat = True
            self.wake()

    def _report(self, error: Exception) -> None:
        self._loop.call_exception_handler({"message": "a lane's handler has failed", "exception": error})


def _parse(data: bytes) -> Batch:
    if len(data) > BATCH_BYTES:
        raise Malformed(f"a batch is over {BATCH_BYTES >> 20} MiB")
    try:
        batch = Batch.FromString(data)
    except DecodeError:
        raise Malformed("a batch is malformed") from None
    if len(batch.lanes) != len(batch.frames):
        raise Malformed("a batch has not one lane for each frame")
    return batch
