"""Checksums of device memory. They are planned ahead, queued like any other work, and read afterwards."""

import contextlib
from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mulligan._native import ffi, lib
from mulligan.protocol.channel import address_of, pointer
from mulligan.protocol.points import Block
from mulligan.proxy import overhead, vendor
from mulligan.proxy.memory import Memory
from mulligan.proxy.pinning import new_buffer
from mulligan.proxy.vendor import call, check, launch

MOST_BLOCKS = 16384  # in one round
BLOCKS_A_PIECE = 4  # of threads, so that each reads 64 KiB
_MOST_PIECES = 8192  # in one launch
_PIECE_BYTES: int = ffi.sizeof("mg_piece")
_SMALLEST_BUFFER = 1 << 20
_MASK = 2**64 - 1


def host_checksum(data: bytes) -> int:
    """What the kernel should compute, for the health check."""
    total = 0
    for index, word in enumerate(array("I", data)):
        x = (word + (index + 1) * 0x9E3779B97F4A7C15) & _MASK
        x = ((x ^ x >> 32) * 0xD6E8FEB86659FD93) & _MASK
        total += x ^ x >> 32
    return total & _MASK


class ChecksumKernel:
    """The checksum kernel and its buffers on the device. Only one stream may use them."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self.pieces = vendor.allocate(_MOST_PIECES * _PIECE_BYTES + 8 * (MOST_BLOCKS + 1))
        self.results = self.pieces + _MOST_PIECES * _PIECE_BYTES


class _Round(NamedTuple):
    first: int
    """The index of its first word among those of all rounds. It has one for each block, and one for NaNs."""
    blocks: int
    table: int
    pieces: int
    tails: list[tuple[int, Block]]
    """By index: the bytes after a block's last whole word."""


class DeviceChecksums:
    """The checksums of blocks on one device. When a plan is made, none of the last may still be queued."""

    def __init__(self, kernel: ChecksumKernel) -> None:
        self._kernel = kernel
        self._buffer = self._size = self._count = 0
        self._rounds: list[_Round] = []

    def plan(self, rounds: Sequence[Sequence[Block]]) -> None:
        """The pinned buffer holds the checksums, the tails, and each round's table of pieces."""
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

    def shift(self, number: int, offsets: Sequence[int]) -> None:
        """Has each block of a round count as the part of a larger one that begins at its offset.

        The checksums of a block's parts then add up to its own.
        """
        each = self._rounds[number]
        for piece in ffi.cast("mg_piece *", each.table)[0 : each.pieces]:
            piece.first_word += offsets[piece.sum_index] // 4

    def queue(self, stream: Any, number: int | None = None) -> None:
        """The round with this number, or else all rounds."""
        kernel, inwards, outwards = self._kernel, lib.cudaMemcpyHostToDevice, lib.cudaMemcpyDeviceToHost
        for first, blocks, table, pieces, tails in self._rounds if number is None else [self._rounds[number]]:
            nan_flag = kernel.results + 8 * blocks
            call("cudaMemsetAsync", pointer(kernel.results), 0, 8 * (blocks + 1), stream)
            for start in range(0, pieces, _MOST_PIECES):
                count, part = min(_MOST_PIECES, pieces - start), pointer(table + start * _PIECE_BYTES)
                call("cudaMemcpyAsync", pointer(kernel.pieces), part, count * _PIECE_BYTES, inwards, stream)
                arguments = kernel.pieces, kernel.results, nan_flag
                launch(kernel.function, stream, count, *arguments, rows=BLOCKS_A_PIECE)
            results = pointer(self._buffer + 8 * first)
            call("cudaMemcpyAsync", results, pointer(kernel.results), 8 * (blocks + 1), outwards, stream)
            for index, tail in tails:
                target = pointer(self._tail_at(index))
                call("cudaMemcpyAsync", target, pointer(tail.address), tail.bytes, outwards, stream)

    def read(self) -> list[int]:
        """Once the device has finished every round."""
        words = ffi.cast("uint64_t *", self._buffer)
        results: list[int] = ffi.unpack(words, self._count) if self._count else []
        for index, tail in (pair for each in self._rounds for pair in each.tails):
            results[index] ^= int.from_bytes(ffi.buffer(pointer(self._tail_at(index)), tail.bytes), "little")
        for each in reversed(self._rounds):
            del results[each.first + each.blocks]
        return results

    def has_nan(self) -> bool:
        """Once the device has finished. It means something only for blocks of 32-bit or 16-bit floats."""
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


class Checksums:
    """The checksums of blocks on any of the devices, by way of the service streams."""

    def __init__(self, memory: Memory, kernel_on: Callable[[int], ChecksumKernel]) -> None:
        self._memory, self._kernel_on = memory, kernel_on
        self._by_device: dict[int, DeviceChecksums] = {}
        self.devices: list[int] = []
        self._owners: list[int] = []
        self._planned: tuple[tuple[Block, ...], int] | None = None

    def plan(self, blocks: Sequence[Block]) -> None:
        wanted, planned, self._planned = (tuple(blocks), self._memory.unmappings), self._planned, None
        if wanted != planned:
            self._plan(blocks)
        self._planned = wanted

    def _plan(self, blocks: Sequence[Block]) -> None:
        self._owners = self._memory.devices_of(blocks)
        self.devices = sorted(set(self._owners))
        for index in self.devices:
            if index not in self._by_device:
                self._by_device[index] = DeviceChecksums(self._kernel_on(index))
            vendor.use_device(index)
            own = [block for block, owner in zip(blocks, self._owners, strict=True) if owner == index]
            rounds = [own[at : at + MOST_BLOCKS] for at in range(0, len(own), MOST_BLOCKS)]
            self._by_device[index].plan(rounds)

    def queue(self) -> None:
        for index in self.devices:
            self._by_device[index].queue(vendor.borrow_stream(index))

    def read(self) -> tuple[int, ...]:
        if len(self.devices) == 1:
            return tuple(self._by_device[self.devices[0]].read())
        results = {index: iter(self._by_device[index].read()) for index in self.devices}
        return tuple(next(results[owner]) for owner in self._owners)

    def has_nan(self) -> bool:
        return any(self._by_device[index].has_nan() for index in self.devices)

    def take(self, blocks: Sequence[Block]) -> tuple[int, ...]:
        """Plans, queues and reads. Nothing else may be running on the device."""
        self.plan(blocks)
        self.queue()
        for index in self.devices:
            call("cudaStreamSynchronize", vendor.borrow_stream(index))
        vendor.note_progress()
        return self.read()


def queue_behind_job(*several: Checksums, then: Callable[[], None] = lambda: None) -> None:
    """Has the planned checksums taken once all that has been dispatched is finished.

    `then` queues more of the proxy's own work, which is timed with them.
    """
    devices = {device for each in several for device in each.devices}
    for device in devices:
        check(lib.mg_follow_streams(device))
    with overhead.on_device(min(devices)) if devices else contextlib.nullcontext():
        for each in several:
            each.queue()
        then()
