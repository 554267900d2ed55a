"""Checksums of device memory. They are planned ahead, queued like any other work, and read afterwards."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mulligan._native import ffi, lib
from mulligan.protocol.channel import address_of, pointer
from mulligan.protocol.points import Block
from mulligan.proxy.pinning import new_buffer
from mulligan.proxy.vendor import call, launch, result

BLOCKS = 16384  # in one round
_PIECES = 8192  # in one launch
_PIECE_BYTES: int = ffi.sizeof("mg_piece")
_SMALLEST_BUFFER = 1 << 20


class Kernel:
    """With its room on the device, which only one stream may use."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self.pieces = address_of(result("void *", "cudaMalloc", _PIECES * _PIECE_BYTES + 8 * (BLOCKS + 1)))
        self.sums = self.pieces + _PIECES * _PIECE_BYTES


class _Round(NamedTuple):
    first: int
    """The index of its first word among those of all rounds. It has one for each block, and one for NaNs."""
    blocks: int
    table: int
    pieces: int
    tails: list[tuple[int, Block]]
    """By index: the bytes after a block's last whole word."""


class Sums:
    """On one device. Nothing of an earlier plan may still be queued when the next is made."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._buffer = self._size = self._count = 0
        self._rounds: list[_Round] = []

    def plan(self, rounds: Sequence[Sequence[Block]]) -> None:
        """The pinned buffer holds the sums, the tails, and each round's table of pieces."""
        ranges = [ffi.new("mg_range[]", blocks) for blocks in rounds]
        pieces = [lib.mg_cut_pieces(each, len(each), ffi.NULL) for each in ranges]
        self._count, self._rounds = sum(map(len, rounds)) + len(rounds), []
        self._make_room(16 * self._count + _PIECE_BYTES * sum(pieces))
        first, table = 0, self._buffer + 16 * self._count
        for blocks, each, count in zip(rounds, ranges, pieces, strict=True):
            lib.mg_cut_pieces(each, len(each), ffi.cast("mg_piece *", table))
            tails = [
                (index, Block(address + size - size % 4, size % 4))
                for index, (address, size) in enumerate(blocks, first)
                if size % 4
            ]
            self._rounds.append(_Round(first, len(blocks), table, count, tails))
            first, table = first + len(blocks) + 1, table + count * _PIECE_BYTES

    def queue(self, stream: Any, number: int | None = None) -> None:
        """One round, or all."""
        kernel, inwards, outwards = self._kernel, lib.cudaMemcpyHostToDevice, lib.cudaMemcpyDeviceToHost
        for first, blocks, table, pieces, tails in self._rounds if number is None else [self._rounds[number]]:
            call("cudaMemsetAsync", pointer(kernel.sums), 0, 8 * (blocks + 1), stream)
            for start in range(0, pieces, _PIECES):
                count, part = min(_PIECES, pieces - start), pointer(table + start * _PIECE_BYTES)
                call("cudaMemcpyAsync", pointer(kernel.pieces), part, count * _PIECE_BYTES, inwards, stream)
                launch(kernel.function, stream, count, kernel.pieces, kernel.sums, kernel.sums + 8 * blocks)
            sums = pointer(self._buffer + 8 * first)
            call("cudaMemcpyAsync", sums, pointer(kernel.sums), 8 * (blocks + 1), outwards, stream)
            for index, tail in tails:
                target = pointer(self._tail_at(index))
                call("cudaMemcpyAsync", target, pointer(tail.address), tail.bytes, outwards, stream)

    def read(self) -> list[int]:
        """Once the device has finished every round."""
        sums: list[int] = ffi.unpack(ffi.cast("uint64_t *", self._buffer), self._count) if self._count else []
        for index, tail in (pair for each in self._rounds for pair in each.tails):
            sums[index] ^= int.from_bytes(ffi.buffer(pointer(self._tail_at(index)), tail.bytes), "little")
        for each in reversed(self._rounds):
            del sums[each.first + each.blocks]
        return sums

    def has_nan(self) -> bool:
        """Also once it has finished. Only a block of 32-bit or 16-bit floats can tell."""
        words = ffi.cast("uint64_t *", self._buffer)
        return any(words[each.first + each.blocks] for each in self._rounds)

    def _tail_at(self, index: int) -> int:
        return self._buffer + 8 * (self._count + index)

    def _make_room(self, size: int) -> None:
        # The old buffer stays, because freeing it would wait for the device.
        if size > self._size:
            size = max(2 * size, _SMALLEST_BUFFER)
            self._buffer = address_of(new_buffer(size))
            self._size = size
