"""Where one rank's snapshots are kept: chunks in a file in memory and, past its cap, in one on disk.

Snapshots share the chunks that did not change between them. A new one goes into the gaps that those still
kept have left, so it never harms them.
"""

import errno
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from mulligan.host.memory import MIB
from mulligan.protocol.points import Block, Point

CHUNK_BYTES = 4 * MIB
ON_DISK = 1 << 62
"""A chunk's place is its offset in the first file, or this plus its offset in the second."""
NO_FILE = -1
_REMEMBERED = 4  # snapshots


def split(address: int, size: int) -> list[Block]:
    return [Block(address + start, min(CHUNK_BYTES, size - start)) for start in range(0, size, CHUNK_BYTES)]


def chunks(blocks: Iterable[Block]) -> tuple[Block, ...]:
    return _chunks(tuple(blocks))


@functools.lru_cache(maxsize=32)  # most are the same at every step
def _chunks(blocks: tuple[Block, ...]) -> tuple[Block, ...]:
    return tuple(chunk for block in blocks for chunk in split(*block))


def one_after_another(blocks: Sequence[Block]) -> list[int]:
    """Their places in a private store."""
    return list(itertools.accumulate((block.bytes for block in blocks), initial=0))[:-1]


@functools.lru_cache(maxsize=_REMEMBERED)
def _runs(saved: tuple[Block, ...], places: tuple[int, ...]) -> list[tuple[int, int]]:
    """The starts and ends of the stretches of the pool that these chunks fill."""
    runs: list[tuple[int, int]] = []
    for place, (_, size) in sorted(zip(places, saved, strict=True)):
        start = runs.pop()[0] if runs and runs[-1][1] == place else place
        runs.append((start, place + size))
    return runs


@functools.lru_cache(maxsize=_REMEMBERED)
def _index(
    saved: tuple[Block, ...], checksums: tuple[int, ...], places: tuple[int, ...]
) -> dict[tuple[Block, int], int]:
    return dict(zip(zip(saved, checksums, strict=True), places, strict=True))


def _extents(kept: Iterable[Point]) -> list[tuple[int, int]]:
    return sorted({run for point in kept for run in _runs(point.saved, point.places)})


def _gaps(taken: Sequence[tuple[int, int]], start: int, end: int) -> Iterator[tuple[int, int]]:
    for first, last in taken:
        if start < last and first < end:
            yield start, first
            start = last
    yield start, end


class _Room:
    """Places for new chunks, in the first `memory` bytes of host memory as far as they go."""

    def __init__(self, kept: Iterable[Point], memory: int) -> None:
        taken = _extents(kept)
        self._gaps = iter([*_gaps(taken, 0, memory), *_gaps(taken, ON_DISK, 2 * ON_DISK)])
        self._start, self._end = next(self._gaps)

    def take(self, size: int) -> int:
        while self._start + size > self._end:
            self._start, self._end = next(self._gaps)
        self._start += size
        return self._start - size


class Layout(_Room):
    """Of a new snapshot beside those that are kept."""

    def __init__(self, kept: Sequence[Point], memory: int) -> None:
        super().__init__(kept, memory)
        self._indices = [_index(each.saved, each.saved_sums, each.places) for each in kept]

    def find(self, chunk: Block, checksum: int) -> int | None:
        """Its place, if one of them holds it already."""
        for index in self._indices:
            if (place := index.get((chunk, checksum))) is not None:
                return place
        return None


def arrange(sizes: Iterable[int], kept: Iterable[Point], memory: int) -> list[int]:
    return list(map(_Room(kept, memory).take, sizes))


class Pool(NamedTuple):
    memory_file: int
    disk_file: int

    @property
    def files(self) -> list[int]:
        return [file for file in self if file != NO_FILE]

    def write(self, place: int, data: memoryview) -> None:
        file, offset = self._locate(place)
        while data:
            written = os.pwrite(file, data, offset)
            data, offset = data[written:], offset + written

    def read_into(self, place: int, data: memoryview) -> None:
        file, offset = self._locate(place)
        if os.preadv(file, [data], offset) != len(data):
            raise OSError(errno.EIO, "a snapshot is shorter than it was")

    def shrink(self, kept: Sequence[Point], snapshots: int) -> None:
        """Leaves room for so many, since the next is quicker to write into pages that exist."""
        ends = [end for _, end in _extents(kept)]
        room = snapshots * max((point.saved_bytes for point in kept), default=0)
        for file, base in ((self.memory_file, 0), (self.disk_file, ON_DISK)):
            size = max([room, *(end - base for end in ends if base < end < base + ON_DISK)])
            if file != NO_FILE and os.fstat(file).st_size > size:
                os.ftruncate(file, size)

    def _locate(self, place: int) -> tuple[int, int]:
        if place < ON_DISK:
            return self.memory_file, place
        if self.disk_file == NO_FILE:
            raise OSError(errno.ENOSPC, "--snapshot-memory or the host's memory is full")
        return self.disk_file, place - ON_DISK


def bytes_on_disk(snapshot: Point) -> int:
    if max(snapshot.places, default=0) < ON_DISK:
        return 0
    return sum(end - start for start, end in _extents([snapshot]) if start >= ON_DISK)
