"""Copies saved GPU memory between the agent's pools and a checkpoint."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mulligan._native import ffi, lib
from mulligan.checkpoints import replicas
from mulligan.checkpoints.chunk_writer import ChunkWriter, Group, Source
from mulligan.checkpoints.chunks import Buffer, bytes_of, read_index
from mulligan.checkpoints.draft import Draft
from mulligan.checkpoints.manifest import DEVICE, Extent
from mulligan.errors import Damaged
from mulligan.host import threads
from mulligan.protocol import pool
from mulligan.protocol.points import Block, Point
from mulligan.protocol.pool import Pool


class Piece(NamedTuple):
    """Where a block's bytes are on the host."""

    block: Block
    checksum: int
    source: Pool
    place: int

    @property
    def whereabouts(self) -> tuple[Pool, int, int]:
        return self.source, self.place, self.block.bytes


def pieces_of(point: Point, source: Pool) -> list[Piece]:
    """`source` is a snapshot's pool, or a just-in-time point's private store."""
    places = point.places or pool.one_after_another(point.saved)
    return [
        Piece(block, checksum, source, place)
        for block, checksum, place in zip(point.saved, point.saved_sums, places, strict=True)
    ]


class Writer:
    """Stores equal bytes once, whichever ranks hold them."""

    def __init__(self, pieces: Iterable[tuple[int, Piece]]) -> None:
        """Each piece comes with its rank."""
        alike: dict[replicas.Key, dict[tuple[Pool, int, int], Source]] = {}
        for rank, piece in pieces:
            (address, size), read = piece.block, functools.partial(piece.source.read_into, piece.place)
            source = Source(f"rank {rank} at {address:#x}", size, read, piece.checksum)
            alike.setdefault((piece.checksum, size), {}).setdefault(piece.whereabouts, source)
        self.sources = {key: list(sources.values()) for key, sources in alike.items()}
        self.bytes = sum(size * len(sources) for (_, size), sources in alike.items())
        in_order = (whereabouts for sources in alike.values() for whereabouts in sources)
        self._places = {whereabouts: index for index, whereabouts in enumerate(in_order)}

    def write(self, draft: Draft, last: Path | None, pairing: replicas.Pairing) -> None:
        groups = [Group(sources, is_hashed=key in pairing.theirs) for key, sources in self.sources.items()]
        common, own = (
            [each for each in groups if each.is_hashed],
            [each for each in groups if not each.is_hashed],
        )
        writer = ChunkWriter(draft, DEVICE)
        if common and pairing.await_leader:
            writer.write([own], last)
            replicas.follow(writer, common, pairing.await_leader, draft.progress)
            writer.write([[group for group in common if not group.chunks]])
        else:
            writer.write([common, own], last)
        writer.finish(groups)

    def placed(self, point: Point, pieces: Sequence[Piece]) -> Point:
        """The point with these pieces, and their places in the checkpoint."""
        saved, checksums = tuple(each.block for each in pieces), tuple(each.checksum for each in pieces)
        places = tuple(self._places[each.whereabouts] for each in pieces)
        return replace(point, saved=saved, saved_sums=checksums, places=places)

    def extents(self, pieces: Sequence[Piece]) -> tuple[Extent, ...]:
        return tuple(sorted(Extent(*each.block, self._places[each.whereabouts]) for each in pieces))


class Reader:
    def __init__(self, checkpoint: Path) -> None:
        self._folder = checkpoint / DEVICE
        self._chunks = read_index(self._folder)

    def copy(self, point: Point, target: Pool, places: Sequence[int]) -> None:
        def copy(pieces: Sequence[tuple[Block, int, int, int]]) -> None:
            buffer = Buffer()
            for (address, size), checksum, index, place in pieces:
                words = buffer.load(self._folder, self._chunks[index].layers, size)
                if lib.mg_checksum(ffi.from_buffer(words), size) != checksum:
                    raise Damaged(f"the device memory at {address:#x} is not as it was written")
                target.write(place, bytes_of(words, size))

        pieces = list(zip(point.saved, point.saved_sums, point.places, places, strict=True))
        threads.in_parallel(copy, [pieces[start :: threads.count()] for start in range(threads.count())])


def load_snapshot(reader: Reader, point: Point, target: Pool, kept: Sequence[Point], memory: int) -> Point:
    """Copies a snapshot into the pool. Returns the point with its places there."""
    places = pool.arrange((chunk.bytes for chunk in point.saved), kept, memory)
    reader.copy(point, target, places)
    return replace(point, places=tuple(places))


def load_private(reader: Reader, point: Point, store: Pool) -> Point:
    reader.copy(point, store, pool.one_after_another(point.saved))
    return replace(point, places=())
