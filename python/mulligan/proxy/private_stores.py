"""Copies a step's private blocks between the device and a file of the agent's."""

import os
from collections.abc import Sequence

from mulligan._native import lib
from mulligan.protocol.channel import pointer
from mulligan.protocol.points import Block
from mulligan.proxy import vendor
from mulligan.proxy.memory import Memory
from mulligan.proxy.pinning import PinnedFile
from mulligan.proxy.vendor import call

_ROUNDING = 1 << 20


def _rounded(blocks: Sequence[Block]) -> int:
    return -(-sum(block.bytes for block in blocks) // _ROUNDING) * _ROUNDING


class Store:
    """Copies go on the service streams, and the next drain waits for them."""

    def __init__(self, file: int, memory: Memory) -> None:
        self._file, self._pinned, self._memory = file, PinnedFile(file), memory

    def is_ready_for(self, blocks: Sequence[Block]) -> bool:
        """Whether a copy can be queued without waiting for the device."""
        return _rounded(blocks) <= self._pinned.pinned_bytes

    def save(self, blocks: Sequence[Block]) -> None:
        self._copy(blocks, lib.cudaMemcpyDeviceToHost)

    def load(self, blocks: Sequence[Block]) -> None:
        """`blocks` are those that were saved."""
        self._copy(blocks, lib.cudaMemcpyHostToDevice)

    def read(self, blocks: Sequence[Block], wanted: Block) -> bytes:
        """One of the `blocks` that were saved."""
        offset = sum(block.bytes for block in blocks[: blocks.index(wanted)])
        return os.pread(self._file, wanted.bytes, offset)

    def _copy(self, blocks: Sequence[Block], direction: int) -> None:
        self._pinned.cover(_rounded(blocks))
        place = 0
        for block in blocks:
            stream = vendor.borrow_stream(self._memory.device_of(block))
            for host, offset, size in self._pinned.spans(place, block.bytes):
                ends = [pointer(host), pointer(block.address + offset)]
                target, source = ends if direction == lib.cudaMemcpyDeviceToHost else ends[::-1]
                call("cudaMemcpyAsync", target, source, size, direction, stream)
            vendor.note_progress()
            place += block.bytes
