"""Moves chunks between the device and the pool, on I/O threads.

The device copies straight to what is pinned of the pool. The rest goes through buffers, which is quicker than
waiting for pinning. That is the part on disk, pages that are new, and everything in a new proxy.
"""

import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from mulligan._native import ffi, lib
from mulligan.protocol.channel import pointer
from mulligan.protocol.points import Block
from mulligan.protocol.pool import CHUNK_BYTES, Pool
from mulligan.proxy import checksums, vendor
from mulligan.proxy.device_kernels import STAGING_BYTES, Device, DeviceKernels
from mulligan.proxy.pinning import PinnedFile, new_buffer
from mulligan.proxy.vendor import VendorError, call, result

_MOST_THREADS = 4
_ALIGNMENT = 256
_POLL_SECONDS, _SLOW_POLL_SECONDS = 0.0001, 0.0005
_BATCHES_AHEAD = 16  # waiting for the device this often shows progress, and lets a copy be cancelled
NOWHERE = -1
"""The place of a chunk of which only the checksum is wanted."""


class Item(NamedTuple):
    chunk: Block
    device: int
    place: int
    checksum: int | None = None
    """The checksum that the bytes must have, if the job may be changing them."""
    offset: int = 0
    """In its block, if its share of that one's checksum is wanted."""


class Found(NamedTuple):
    """Of a chunk's bytes as they were copied."""

    checksum: int
    share: int


Batch = list[tuple[Item, int]]
"""Items of one device, each with its offset in a buffer."""


def _batches(items: Iterable[Item], room: int) -> Iterator[Batch]:
    batch: Batch = []
    used = 0
    for item in items:
        is_full = used + item.chunk.bytes > room or len(batch) == checksums.MOST_BLOCKS // 2
        if batch and (is_full or item.device != batch[0][0].device):
            yield batch
            batch, used = [], 0
        batch.append((item, used))
        used += -(-item.chunk.bytes // _ALIGNMENT) * _ALIGNMENT
    if batch:
        yield batch


def _new_stream() -> Any:
    return result("void *", "cudaStreamCreateWithPriority", lib.cudaStreamNonBlocking, 0)


def _copy(target: int, source: int, size: int, stream: Any) -> None:
    call("cudaMemcpyAsync", pointer(target), pointer(source), size, lib.cudaMemcpyDefault, stream)


def _await(stream: Any, pause: float = _POLL_SECONDS) -> None:
    while (status := lib.mg_call_cudaStreamQuery(stream)) == lib.cudaErrorNotReady:
        time.sleep(pause)
    if status:
        raise VendorError(lib.MG_RUNTIME, "cudaStreamQuery", status)
    vendor.note_progress()


class _DirectWorker:
    """Copies for one device. A chunk that may be changing is staged there, and that copy is checked."""

    def __init__(self, device: Device, pool: PinnedFile) -> None:
        self._device, self._pool, self._stream = device, pool, _new_stream()
        self._planned: list[list[tuple[int, int]]] = []

    def move(self, saving: bool, items: Sequence[Item], cancelled: threading.Event) -> list[Block]:
        """Returns the chunks that had changed."""
        if items[0].checksum is not None:
            found = self.stage(items, cancelled, None)
            return [item.chunk for item in items if found and found[item.chunk].checksum != item.checksum]
        call("cudaSetDevice", self._device.index)
        for number, batch in enumerate(_batches(items, STAGING_BYTES)):
            if number % _BATCHES_AHEAD == 0:
                _await(self._stream)
                if cancelled.is_set():
                    return []
            for item, _ in batch:
                self.queue(saving, item.chunk, item.place, self._stream)
        _await(self._stream)
        return []

    def queue(self, saving: bool, block: Block, place: int, stream: Any) -> None:
        for host, offset, part in self._pool.spans(place, block.bytes):
            ends = host, block.address + offset
            _copy(*(ends if saving else ends[::-1]), part, stream)

    def stage(
        self, items: Sequence[Item], cancelled: threading.Event, buffered: "_BufferedWorker | None"
    ) -> dict[Block, Found]:
        """`buffered` is for places that are not pinned. Finds nothing if it is cancelled."""
        call("cudaSetDevice", self._device.index)
        staging, staged, limit = self._device.staging, self._device.staged_checksums, self._pool.pinned_bytes
        self._plan(batches := list(_batches(items, STAGING_BYTES)))
        for number, batch in enumerate(batches):
            if number % _BATCHES_AHEAD == 0:
                _await(self._stream, _SLOW_POLL_SECONDS)
            if cancelled.is_set():
                _await(self._stream)
                return {}
            direct, unpinned = Batch(), []
            for item, at in batch:
                _copy(staging + at, *item.chunk, self._stream)
                if item.place + item.chunk.bytes > limit and item.place != NOWHERE:
                    unpinned.append(Item(Block(staging + at, item.chunk.bytes), item.device, item.place))
                elif item.place != NOWHERE:
                    direct.append((item, at))
            staged.queue(self._stream, number)
            for item, at in direct:
                self.queue(True, Block(staging + at, item.chunk.bytes), item.place, self._stream)
            if unpinned:
                assert buffered
                _await(self._stream)
                buffered.move(True, deque(_batches(unpinned, CHUNK_BYTES)), cancelled)
        _await(self._stream, _SLOW_POLL_SECONDS)
        sums, found = iter(staged.read()), {}
        for item in items:
            checksum = next(sums)
            found[item.chunk] = Found(checksum, next(sums) if item.offset else checksum)
        return {} if cancelled.is_set() else found

    def _plan(self, batches: Sequence[Batch]) -> None:
        """Most snapshots have the chunks of the last."""
        shape = [[(item.chunk.bytes, item.offset) for item, _ in batch] for batch in batches]
        if shape == self._planned:
            return
        self._planned, staged = [], self._device.staged_checksums
        rounds = [
            [
                (Block(self._device.staging + at, item.chunk.bytes), offset)
                for item, at in batch
                for offset in ((0, item.offset) if item.offset else (0,))
            ]
            for batch in batches
        ]
        staged.plan([[block for block, _ in each] for each in rounds])
        for number, each in enumerate(rounds):
            if any(offsets := [offset for _, offset in each]):
                staged.shift(number, offsets)
        self._planned = shape


class _BufferedWorker:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._buffer = new_buffer(CHUNK_BYTES)
        self._view = memoryview(ffi.buffer(self._buffer, CHUNK_BYTES))
        self.streams: dict[int, Any] = {}

    def move(self, saving: bool, batches: deque[Batch], cancelled: threading.Event) -> list[Block]:
        """Shares the batches with the other workers. Returns the chunks that had changed."""
        changed: list[Block] = []
        while not cancelled.is_set():
            try:
                batch = batches.popleft()
            except IndexError:
                break
            changed += self._save(batch) if saving else self._load(batch)
        return changed

    def _save(self, batch: Batch) -> Iterator[Block]:
        self._copy(batch, lib.cudaMemcpyDeviceToHost)
        for item, at in batch:
            if item.checksum is None or item.checksum == lib.mg_checksum(self._buffer + at, item.chunk.bytes):
                self._pool.write(item.place, self._view[at : at + item.chunk.bytes])
            else:
                yield item.chunk

    def _load(self, batch: Batch) -> Iterable[Block]:
        for item, at in batch:
            self._pool.read_into(item.place, self._view[at : at + item.chunk.bytes])
        self._copy(batch, lib.cudaMemcpyHostToDevice)
        return ()

    def _copy(self, batch: Batch, direction: int) -> None:
        device = batch[0][0].device
        call("cudaSetDevice", device)
        for item, at in batch:
            ends = [self._buffer + at, pointer(item.chunk.address)]
            target, source = ends if direction == lib.cudaMemcpyDeviceToHost else ends[::-1]
            call("cudaMemcpyAsync", target, source, item.chunk.bytes, direction, self.streams[device])
        _await(self.streams[device])


Part = Callable[[threading.Event], list[Block]]


class Copy:
    def __init__(self, parts: Iterable[Part], threads: ThreadPoolExecutor) -> None:
        self._cancelled = threading.Event()
        self._parts = [threads.submit(part, self._cancelled) for part in parts]

    def on_progress(self, callback: Callable[[], None]) -> None:
        """Called from any thread, and for the last time once the copy is done."""
        for part in self._parts:
            part.add_done_callback(lambda _: callback())

    @property
    def is_done(self) -> bool:
        return all(part.done() for part in self._parts)

    def result(self) -> list[Block]:
        """The chunks that changed under the copy. Raises OSError if the pool had no room."""
        wait(self._parts)
        return [chunk for part in self._parts for chunk in part.result()]

    def cancel(self) -> None:
        self._cancelled.set()
        wait(self._parts)


class Copier:
    """One copy at a time. It starts with the device idle, because unpinning memory waits for that."""

    def __init__(self, pool: Pool, pinned: PinnedFile, device_kernels: DeviceKernels) -> None:
        self._pool, self._pinned, self._device_kernels = pool, pinned, device_kernels
        self._count = min(_MOST_THREADS, len(os.sched_getaffinity(0)))
        self._threads = ThreadPoolExecutor(self._count + 1, "copier")
        self._direct: dict[int, _DirectWorker] = {}
        self._buffered: list[_BufferedWorker] = []

    def save(self, items: Iterable[Item]) -> Copy:
        """Either all of them have a checksum, or none."""
        return self._start(True, list(items))

    def load(self, items: Iterable[Item]) -> Copy:
        return self._start(False, list(items))

    def queue_saving(self, items: Sequence[Item]) -> None:
        """Of one device, which must be idle. They are saved once its service stream has finished."""
        limit, worker = self._pinned.pinned_bytes, self._direct_worker(items[0].device)
        if any(item.place + item.chunk.bytes > limit for item in items):
            self.save(item._replace(checksum=None) for item in items).result()
            return
        stream = vendor.borrow_stream(items[0].device)
        for item in items:
            worker.queue(True, item.chunk, item.place, stream)

    def start(self, device: int, part: Part) -> Copy:
        """For one that uses `stage`."""
        self._direct_worker(device)
        self._buffered_workers(1, [device])
        return Copy([part], self._threads)

    def stage(self, items: Sequence[Item], cancelled: threading.Event) -> dict[Block, Found]:
        """Saves chunks of one device that the job may be changing, and tells what it has found."""
        return self._direct[items[0].device].stage(items, cancelled, self._buffered[0]) if items else {}

    def _direct_worker(self, device: int) -> _DirectWorker:
        if device not in self._direct:
            vendor.use_device(device)
            self._direct[device] = _DirectWorker(self._device_kernels.prepare(device), self._pinned)
        return self._direct[device]

    def _start(self, saving: bool, items: list[Item]) -> Copy:
        self._pinned.drop_cut_pages()
        limit = self._pinned.pinned_bytes
        direct = [item for item in items if item.place + item.chunk.bytes <= limit]
        buffered = (item for item in items if item.place + item.chunk.bytes > limit)
        parts: list[Part] = []
        for index in {item.device for item in direct}:
            own = [item for item in direct if item.device == index]
            parts.append(functools.partial(self._direct_worker(index).move, saving, own))
        batches = deque(_batches(buffered, CHUNK_BYTES))
        workers = self._buffered_workers(len(batches), {batch[0][0].device for batch in batches})
        parts += [functools.partial(worker.move, saving, batches) for worker in workers]
        return Copy(parts, self._threads)

    def _buffered_workers(self, batches: int, devices: Iterable[int]) -> list[_BufferedWorker]:
        wanted = min(self._count, batches)
        for device in devices:
            vendor.use_device(device)
            self._buffered += [_BufferedWorker(self._pool) for _ in range(wanted - len(self._buffered))]
            for worker in self._buffered[:wanted]:
                if device not in worker.streams:
                    worker.streams[device] = _new_stream()
        return self._buffered[:wanted]
