"""Copies blocks between the device and the agent's files in host memory, which outlive the proxy."""

import contextlib
import os
from collections.abc import Callable, Container, Iterator, Sequence

from mulligan._native import lib
from mulligan.channel import map_file, pointer, unmap
from mulligan.points import Block
from mulligan.proxy import vendor
from mulligan.proxy.memory import Memory
from mulligan.proxy.vendor import VendorError, call

_CHUNK = 64 << 20  # between two signs of life
_ROUNDING = 1 << 20


class Store:
    """`pinned` keeps the file mapped and registered, for the small copy that is made every step."""

    def __init__(self, file: int, pinned: bool, memory: Memory, drain: Callable[[], None]) -> None:
        self._file, self._pinned, self._memory, self._drain = file, pinned, memory, drain
        self._address = self._size = 0
        self._registered = False

    def save(self, blocks: Sequence[Block]) -> None:
        """Raises OSError if the host has no memory for them."""
        self._copy(blocks, None, lib.cudaMemcpyDeviceToHost)

    def load(self, blocks: Sequence[Block], only: Container[int] | None = None) -> None:
        """`blocks` are those that were saved. `only` picks some by address."""
        self._copy(blocks, only, lib.cudaMemcpyHostToDevice)

    def read(self, blocks: Sequence[Block], wanted: Block) -> bytes:
        """One of the `blocks` that were saved."""
        offset = sum(block.bytes for block in blocks[: blocks.index(wanted)])
        return os.pread(self._file, wanted.bytes, offset)

    def _copy(self, blocks: Sequence[Block], only: Container[int] | None, direction: int) -> None:
        if not blocks:
            return
        with self._mapped(sum(block.bytes for block in blocks)) as host:
            for block in blocks:
                if only is None or block.address in only:
                    stream = vendor.borrow_stream(self._memory.device_of(block))
                    for start in range(0, block.bytes, _CHUNK):
                        ends = [pointer(host + start), pointer(block.address + start)]
                        target, source = ends if direction == lib.cudaMemcpyDeviceToHost else ends[::-1]
                        call(
                            "cudaMemcpyAsync",
                            target,
                            source,
                            min(_CHUNK, block.bytes - start),
                            direction,
                            stream,
                        )
                        vendor.note_progress()
                host += block.bytes
            self._drain()

    @contextlib.contextmanager
    def _mapped(self, size: int) -> Iterator[int]:
        if size > self._size:
            self._release()
            size = -(-size // _ROUNDING) * _ROUNDING
            for start in range(0, size, _CHUNK):
                os.posix_fallocate(self._file, start, min(_CHUNK, size - start))
                vendor.note_progress()
            self._address, self._size = map_file(self._file, size), size
            if self._pinned:
                # Without it the copies are slower, and no less right.
                with contextlib.suppress(VendorError):
                    call("cudaHostRegister", pointer(self._address), size, lib.cudaHostRegisterPortable)
                    self._registered = True
        try:
            yield self._address
        finally:
            if not self._pinned:
                self._release()

    def _release(self) -> None:
        if self._registered:
            call("cudaHostUnregister", pointer(self._address))
        if self._size:
            unmap(self._address, self._size)
        self._address, self._size, self._registered = 0, 0, False
