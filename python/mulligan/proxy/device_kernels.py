"""The proxy's own kernels: checksums, the health check, and those that inject a fault."""

import os
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mulligan._native import ffi, lib
from mulligan.faults import FaultKind
from mulligan.protocol.channel import pointer
from mulligan.protocol.points import Block
from mulligan.protocol.pool import CHUNK_BYTES
from mulligan.proxy import vendor
from mulligan.proxy.checksums import ChecksumKernel, Checksums, DeviceChecksums, host_checksum
from mulligan.proxy.memory import Memory
from mulligan.proxy.vendor import Failure, call, result

STAGING_BYTES = 4 * CHUNK_BYTES


class Device:
    """Its buffers are allocated at first use, so that a job that fills the GPU can still be recovered."""

    def __init__(self, index: int) -> None:
        self.index = index
        vendor.use_device(index)
        self._image = ffi.new("char[]", Path(__file__).with_suffix(".ptx").read_bytes())
        module = result("void *", "cuModuleLoadData", self._image)
        checksum, self.spin, self.drag = (
            result("void *", "cuModuleGetFunction", module, ffi.new("char[]", b"mulligan_" + name))
            for name in (b"checksum", b"spin", b"drag")
        )
        self.kernel = ChecksumKernel(checksum)
        """For the service stream."""
        self.staging = vendor.allocate(STAGING_BYTES)
        self.staged_checksums = DeviceChecksums(ChecksumKernel(checksum))
        """Only the copier and the health check use these two."""
        lib.mg_offer_checks(index, checksum, vendor.allocate(lib.MG_CHECK_BYTES))

    def check_health(self) -> None:
        pattern, start = os.urandom(4000), self.staging + 4  # neither end is aligned for the wide loads
        stream, source, staged = (
            vendor.borrow_stream(self.index),
            ffi.from_buffer(pattern),
            self.staged_checksums,
        )
        call("cudaMemcpyAsync", pointer(start), source, len(pattern), lib.cudaMemcpyHostToDevice, stream)
        staged.plan([[Block(start, len(pattern))]])
        staged.queue(stream)
        call("cudaStreamSynchronize", stream)
        has_nan = any(word & 0x7FFFFFFF > 0x7F800000 for word in array("I", pattern))
        if staged.read() != [host_checksum(pattern)] or staged.has_nan() != has_nan:
            detail = "the GPU failed its health check: it computed a wrong checksum"
            raise Failure.of_fault(FaultKind.STICKY, detail)


class DeviceKernels:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._devices: dict[int, Device] = {}
        self._checksums = self.new_checksums()

    def prepare(self, index: int) -> Device:
        """A device passes a health check before the job gets any memory on it."""
        if index not in self._devices:
            device = Device(index)
            device.check_health()
            self._devices[index] = device
        return self._devices[index]

    def new_checksums(self) -> Checksums:
        return Checksums(self._memory, lambda index: self.prepare(index).kernel)

    def checksums(self, blocks: Sequence[Block]) -> tuple[int, ...]:
        return self._checksums.take(blocks)

    def read(self, block: Block) -> bytes:
        data = ffi.new("char[]", block.bytes)
        self._copy(block, data, pointer(block.address), lib.cudaMemcpyDeviceToHost)
        return bytes(ffi.buffer(data))

    def write(self, address: int, data: bytes) -> None:
        block = Block(address, len(data))
        self._copy(block, pointer(address), ffi.from_buffer(data), lib.cudaMemcpyHostToDevice)

    def _copy(self, block: Block, target: Any, source: Any, direction: int) -> None:
        stream = vendor.borrow_stream(self.prepare(self._memory.device_of(block)).index)
        call("cudaMemcpyAsync", target, source, block.bytes, direction, stream)
        # A copy of pageable memory may return early, and does where the GPU can reach such memory itself.
        call("cudaStreamSynchronize", stream)
