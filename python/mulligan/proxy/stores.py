"""Copies a step's private blocks between the device and a file of the agent's, which outlives the proxy."""

import contextlib
import os
from collections.abc import Callable, Sequence

from mulligan._native import lib
from mulligan.channel import map_file, pointer, unmap
from mulligan.points import Block
from mulligan.proxy import vendor
from mulligan.proxy.memory import Memory
from mulligan.proxy.vendor import VendorError, call

_ROUNDING = 1 << 20


class Store:
    """The file stays mapped and pinned, because the copy is made every step."""

    def __init__(self, file: int, memory: Memory, drain: Callable[[], None]) -> None:
        self._file, self._memory, self._drain = file, memory, drain
        self._address = self._size = 0
        self._registered = False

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
        if not blocks:
            return
        host = self._map(sum(block.bytes for block in blocks))
        for block in blocks:
            stream = vendor.borrow_stream(self._memory.device_of(block))
            ends = [pointer(host), pointer(block.address)]
            target, source = ends if direction == lib.cudaMemcpyDeviceToHost else ends[::-1]
            call("cudaMemcpyAsync", target, source, block.bytes, direction, stream)
            vendor.note_progress()
            host += block.bytes
        self._drain()

    def _map(self, size: int) -> int:
        if size > self._size:
            self._release()
            size = -(-size // _ROUNDING) * _ROUNDING
            os.posix_fallocate(self._file, 0, size)
            self._address, self._size = map_file(self._file, size), size
            # Without it the copies are slower, and no less right.
            with contextlib.suppress(VendorError):
                call("cudaHostRegister", pointer(self._address), size, lib.cudaHostRegisterPortable)
                self._registered = True
        return self._address

    def _release(self) -> None:
        if self._registered:
            call("cudaHostUnregister", pointer(self._address))
        if self._size:
            unmap(self._address, self._size)
        self._address, self._size, self._registered = 0, 0, False
