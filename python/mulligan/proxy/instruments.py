"""The proxy's own kernels: checksums, the health check, and the means to break a device on purpose."""

import functools
import os
import struct
from array import array
from collections.abc import Sequence
from typing import Any

from mulligan._native import ffi, lib
from mulligan.channel import ARENA_BYTES, address_of, pointer
from mulligan.points import Block
from mulligan.proxy import vendor
from mulligan.proxy.memory import Memory
from mulligan.proxy.vendor import Failure, call, result, state

_PIECE_BYTES = 256 << 10
_PIECES = 16384  # in one launch
_BLOCKS = 16384  # in one round of sums
_PIECE = struct.Struct("4Q")
_THREADS = 256
_MASK = 2**64 - 1


def host_checksum(data: bytes) -> int:
    total = 0
    for index, word in enumerate(array("I", data)):
        x = (word + (index + 1) * 0x9E3779B97F4A7C15) & _MASK
        x = ((x ^ x >> 32) * 0xD6E8FEB86659FD93) & _MASK
        total += x ^ x >> 32
    return total & _MASK


@functools.lru_cache(maxsize=8)
def _pieces(blocks: tuple[Block, ...]) -> bytes:
    return b"".join(
        _PIECE.pack(address + start, min(_PIECE_BYTES, size // 4 * 4 - start), start // 4, index)
        for index, (address, size) in enumerate(blocks)
        for start in range(0, size // 4 * 4, _PIECE_BYTES)
    )


def _finish_copy(stream: Any) -> None:
    """A copy of pageable memory may return early, and does where the GPU can reach such memory itself."""
    call("cudaStreamSynchronize", stream)


class _Device:
    """Its buffers are allocated at first use, so that a job that fills the GPU can still be recovered."""

    def __init__(self, index: int) -> None:
        self.index = index
        vendor.use_device(index)
        with open(os.path.join(os.path.dirname(__file__), "instruments.ptx"), "rb") as file:
            self._image = ffi.new("char[]", file.read())
        module = result("void *", "cuModuleLoadData", self._image)
        self.checksum = result(
            "void *", "cuModuleGetFunction", module, ffi.new("char[]", b"mulligan_checksum")
        )
        self.spin = result("void *", "cuModuleGetFunction", module, ffi.new("char[]", b"mulligan_spin"))
        self._pieces = address_of(result("void *", "cudaMalloc", _PIECES * _PIECE.size))
        self._sums = address_of(result("void *", "cudaMalloc", _BLOCKS * 8))

    def launch(self, function: Any, stream: Any, blocks: int, *arguments: int) -> None:
        config = ffi.new(
            "CUlaunchConfig *", {"gridDimX": blocks, "gridDimY": 1, "gridDimZ": 1, "hStream": stream}
        )
        config.blockDimX, config.blockDimY, config.blockDimZ = _THREADS, 1, 1
        values = ffi.new("uint64_t[]", arguments)
        pointers = ffi.new("void *[]", [values + index for index in range(len(arguments))])
        call("cuLaunchKernelEx", config, function, pointers if arguments else ffi.NULL, ffi.NULL)

    def _write(self, address: int, data: bytes, stream: Any) -> None:
        call(
            "cudaMemcpyAsync",
            pointer(address),
            ffi.from_buffer(data),
            len(data),
            lib.cudaMemcpyHostToDevice,
            stream,
        )
        _finish_copy(stream)

    def read(self, address: int, size: int, stream: Any) -> bytes:
        data = ffi.new("char[]", size)
        call("cudaMemcpyAsync", data, pointer(address), size, lib.cudaMemcpyDeviceToHost, stream)
        _finish_copy(stream)
        return bytes(ffi.buffer(data))

    def sums(self, blocks: tuple[Block, ...]) -> list[int]:
        if len(blocks) > _BLOCKS:
            return self.sums(blocks[:_BLOCKS]) + self.sums(blocks[_BLOCKS:])
        stream = vendor.borrow_stream(self.index)
        call("cudaMemsetAsync", pointer(self._sums), 0, 8 * len(blocks), stream)
        table = _pieces(blocks)
        for start in range(0, len(table), _PIECES * _PIECE.size):
            part = table[start : start + _PIECES * _PIECE.size]
            self._write(self._pieces, part, stream)
            self.launch(self.checksum, stream, len(part) // _PIECE.size, self._pieces, self._sums)
        sums = list(array("Q", self.read(self._sums, 8 * len(blocks), stream)))
        for index, (address, size) in enumerate(blocks):
            if size % 4:
                sums[index] ^= int.from_bytes(self.read(address + size // 4 * 4, size % 4, stream), "little")
        vendor.note_progress()
        return sums

    def check(self) -> None:
        pattern = os.urandom(4 * (2 * _THREADS + 3))
        place = self._sums + 4096
        self._write(place, pattern, vendor.borrow_stream(self.index))
        if self.sums((Block(place, len(pattern)),)) != [host_checksum(pattern)]:
            raise Failure("sticky", "the GPU failed its health check: it computed a wrong checksum")


class Instruments:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._devices: dict[int, _Device] = {}

    def prepare(self, index: int) -> _Device:
        """A device passes a health check before the job gets any memory on it."""
        if index not in self._devices:
            device = _Device(index)
            device.check()
            self._devices[index] = device
        return self._devices[index]

    def read(self, block: Block) -> bytes:
        device = self.prepare(self._memory.device_of(block))
        return device.read(block.address, block.bytes, vendor.borrow_stream(device.index))

    def checksums(self, blocks: Sequence[Block]) -> tuple[int, ...]:
        """Nothing else may be running on the device."""
        by_device: dict[int, list[Block]] = {}
        for block in blocks:
            by_device.setdefault(self._memory.device_of(block), []).append(block)
        sums: dict[Block, int] = {}
        for index, owned in by_device.items():
            sums.update(zip(owned, self.prepare(index).sums(tuple(owned)), strict=True))
        return tuple(sums[block] for block in blocks)

    def corrupt(self, index: int) -> None:
        """A real illegal access, behind the work that is already queued."""
        device, nowhere = self.prepare(index), state.channel.arena + ARENA_BYTES - 4096
        device.launch(device.checksum, vendor.borrow_stream(index, service=False), 1, nowhere, nowhere)

    def hang(self, index: int) -> None:
        device = self.prepare(index)
        device.launch(device.spin, vendor.borrow_stream(index, service=False), 1)
