"""Copies saved GPU memory between the agent's pools and a checkpoint's device file."""

import errno
import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

from mulligan._native import ffi, lib
from mulligan.checkpoints.manifest import Extent
from mulligan.errors import MulliganError
from mulligan.host.progress import Progress
from mulligan.protocol import pool
from mulligan.protocol.points import Block, Point
from mulligan.protocol.pool import Pool


class Piece(NamedTuple):
    """Where a block's bytes are on the host."""

    block: Block
    checksum: int
    source: Pool
    place: int


def pieces_of(point: Point, source: Pool) -> list[Piece]:
    """`source` is a snapshot's pool, or a just-in-time point's private store."""
    places = point.places or pool.one_after_another(point.saved)
    return [
        Piece(block, checksum, source, place)
        for block, checksum, place in zip(point.saved, point.saved_sums, places, strict=True)
    ]


class Writer:
    """Stores equal bytes once, whichever ranks hold them."""

    def __init__(self, file: BinaryIO, progress: Progress) -> None:
        self._file, self._progress = file, progress
        self._offsets: dict[bytes, int] = {}
        self._written: dict[tuple[Pool, int, int], int] = {}

    def add(self, point: Point, pieces: Sequence[Piece]) -> Point:
        """Writes the pieces. Returns the point with their offsets in the file."""
        saved, checksums = tuple(each.block for each in pieces), tuple(each.checksum for each in pieces)
        return replace(point, saved=saved, saved_sums=checksums, places=tuple(map(self._add, pieces)))

    def extents(self, pieces: Sequence[Piece]) -> tuple[Extent, ...]:
        """Writes the pieces."""
        return tuple(sorted(Extent(*piece.block, self._add(piece)) for piece in pieces))

    def _add(self, piece: Piece) -> int:
        if (key := (piece.source, piece.place, piece.block.bytes)) not in self._written:
            self._written[key] = self._store(piece)
        self._progress.advance(piece.block.bytes)
        return self._written[key]

    def _store(self, piece: Piece) -> int:
        data = bytearray(piece.block.bytes)
        piece.source.read_into(piece.place, memoryview(data))
        if lib.mg_checksum(ffi.from_buffer(data), len(data)) != piece.checksum:
            raise MulliganError(f"the host's copy of device memory at {piece.block.address:#x} has changed")
        sha256 = hashlib.sha256(data).digest()
        if sha256 not in self._offsets:
            self._offsets[sha256] = self._file.tell()
            self._file.write(data)
            self._progress.expect(len(data))  # for the checksum, which reads it again
        return self._offsets[sha256]


def load_snapshot(path: Path, point: Point, target: Pool, kept: Sequence[Point], memory: int) -> Point:
    """Copies a snapshot into the pool. Returns the point with its places there."""
    places = pool.arrange((chunk.bytes for chunk in point.saved), kept, memory)
    _copy(path, point, target, places)
    return replace(point, places=tuple(places))


def load_private(path: Path, point: Point, store: Pool) -> Point:
    _copy(path, point, store, pool.one_after_another(point.saved))
    return replace(point, places=())


def _copy(path: Path, point: Point, target: Pool, places: Sequence[int]) -> None:
    with open(path, "rb") as file:
        for block, offset, place in zip(point.saved, point.places, places, strict=True):
            data = os.pread(file.fileno(), block.bytes, offset)
            if len(data) != block.bytes:
                raise OSError(errno.EIO, f"{path} is shorter than it was")
            target.write(place, memoryview(data))
