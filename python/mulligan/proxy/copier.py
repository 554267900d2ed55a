"""Moves chunks between the device and the pool on I/O threads, each with a pinned buffer and a stream."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from mulligan._native import ffi, lib
from mulligan.channel import pointer
from mulligan.points import Block
from mulligan.pool import CHUNK_BYTES, Pool
from mulligan.proxy import vendor
from mulligan.proxy.vendor import VendorError, call, result

_MOST_THREADS = 4
_ALIGNMENT = 256
_POLL_SECONDS = 0.00005


class Item(NamedTuple):
    chunk: Block
    device: int
    place: int
    checksum: int | None = None
    """What the bytes must add up to, if the job may be changing them."""


Batch = list[tuple[Item, int]]
"""Items of one device, each with its offset in a buffer."""


def _batches(items: Iterable[Item]) -> Iterator[Batch]:
    batch: Batch = []
    used = 0
    for item in items:
        if batch and (used + item.chunk.bytes > CHUNK_BYTES or item.device != batch[0][0].device):
            yield batch
            batch, used = [], 0
        batch.append((item, used))
        used += -(-item.chunk.bytes // _ALIGNMENT) * _ALIGNMENT
    if batch:
        yield batch


class _Lane:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._buffer = ffi.cast(
            "char *", result("void *", "cudaHostAlloc", CHUNK_BYTES, lib.cudaHostAllocPortable)
        )
        self._view = memoryview(ffi.buffer(self._buffer, CHUNK_BYTES))
        self.streams: dict[int, Any] = {}

    def save(self, batch: Batch) -> Iterator[Block]:
        """Yields the chunks that had changed."""
        self._move(batch, lib.cudaMemcpyDeviceToHost)
        for item, at in batch:
            if item.checksum is None or item.checksum == lib.mg_checksum(self._buffer + at, item.chunk.bytes):
                self._pool.write(item.place, self._view[at : at + item.chunk.bytes])
            else:
                yield item.chunk

    def load(self, batch: Batch) -> Iterable[Block]:
        for item, at in batch:
            self._pool.read_into(item.place, self._view[at : at + item.chunk.bytes])
        self._move(batch, lib.cudaMemcpyHostToDevice)
        return ()

    def _move(self, batch: Batch, direction: int) -> None:
        device = batch[0][0].device
        call("cudaSetDevice", device)
        for item, at in batch:
            ends = [self._buffer + at, pointer(item.chunk.address)]
            target, source = ends if direction == lib.cudaMemcpyDeviceToHost else ends[::-1]
            call("cudaMemcpyAsync", target, source, item.chunk.bytes, direction, self.streams[device])
        while (status := lib.mg_call_cudaStreamQuery(self.streams[device])) == lib.cudaErrorNotReady:
            time.sleep(_POLL_SECONDS)
        if status:
            raise VendorError(lib.MG_RUNTIME, "cudaStreamQuery", status)


class Copy:
    def __init__(
        self,
        batches: Iterable[Batch],
        movers: Iterable[Callable[[Batch], Iterable[Block]]],
        threads: ThreadPoolExecutor,
    ) -> None:
        self._batches, self._cancelled = deque(batches), threading.Event()
        self._parts = [threads.submit(self._work, move) for move in movers]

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

    def _work(self, move: Callable[[Batch], Iterable[Block]]) -> list[Block]:
        changed: list[Block] = []
        while not self._cancelled.is_set():
            try:
                batch = self._batches.popleft()
            except IndexError:
                break
            changed += move(batch)
            vendor.note_progress()
        return changed


class Copier:
    """One copy at a time. It starts with the device idle, because pinning a buffer may wait for that."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._count = min(_MOST_THREADS, len(os.sched_getaffinity(0)))
        self._threads = ThreadPoolExecutor(self._count, "copier")
        self._lanes: list[_Lane] = []

    def save(self, items: Iterable[Item]) -> Copy:
        batches = list(_batches(items))
        return Copy(batches, [lane.save for lane in self._lanes_for(batches)], self._threads)

    def load(self, items: Iterable[Item]) -> Copy:
        batches = list(_batches(items))
        return Copy(batches, [lane.load for lane in self._lanes_for(batches)], self._threads)

    def _lanes_for(self, batches: list[Batch]) -> list[_Lane]:
        wanted = min(self._count, len(batches))
        for device in {batch[0][0].device for batch in batches}:
            vendor.use_device(device)
            self._lanes += [_Lane(self._pool) for _ in range(wanted - len(self._lanes))]
            for lane in self._lanes[:wanted]:
                if device not in lane.streams:
                    flags = lib.cudaStreamNonBlocking
                    lane.streams[device] = result("void *", "cudaStreamCreateWithPriority", flags, 0)
        return self._lanes[:wanted]
