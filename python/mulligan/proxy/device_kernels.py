"""The proxy's own kernels: checksums, the health check, and the means to break a device on purpose."""

import os
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from mulligan._native import ffi, lib
from mulligan.faults import FaultKind
from mulligan.protocol.channel import ARENA_BYTES, address_of, pointer
from mulligan.protocol.points import Block
from mulligan.protocol.pool import CHUNK_BYTES
from mulligan.proxy import checksums, vendor
from mulligan.proxy.checksums import Kernel, Sums
from mulligan.proxy.memory import Memory
from mulligan.proxy.vendor import Failure, call, result, state

STAGING_BYTES = 4 * CHUNK_BYTES
_MASK = 2**64 - 1


def host_checksum(data: bytes) -> int:
    total = 0
    for index, word in enumerate(array("I", data)):
        x = (word + (index + 1) * 0x9E3779B97F4A7C15) & _MASK
        x = ((x ^ x >> 32) * 0xD6E8FEB86659FD93) & _MASK
        total += x ^ x >> 32
    return total & _MASK


def _finish_copy(stream: Any) -> None:
    """A copy of pageable memory may return early, and does where the GPU can reach such memory itself."""
    call("cudaStreamSynchronize", stream)


class Device:
    """Its buffers are allocated at first use, so that a job that fills the GPU can still be recovered."""

    def __init__(self, index: int) -> None:
        self.index = index
        vendor.use_device(index)
        with open(os.path.join(os.path.dirname(__file__), "device_kernels.ptx"), "rb") as file:
            self._image = ffi.new("char[]", file.read())
        module = result("void *", "cuModuleLoadData", self._image)
        checksum, self.spin, self.drag = (
            result("void *", "cuModuleGetFunction", module, ffi.new("char[]", b"mulligan_" + name))
            for name in (b"checksum", b"spin", b"drag")
        )
        self.kernel = Kernel(checksum)
        """For the service stream."""
        self.staging = address_of(result("void *", "cudaMalloc", STAGING_BYTES))
        self.staged_sums = Sums(Kernel(checksum))
        """These two are the copier's."""
        lib.mg_offer_checks(index, checksum, address_of(result("void *", "cudaMalloc", lib.MG_CHECK_BYTES)))

    def read(self, address: int, size: int, stream: Any) -> bytes:
        data = ffi.new("char[]", size)
        call("cudaMemcpyAsync", data, pointer(address), size, lib.cudaMemcpyDeviceToHost, stream)
        _finish_copy(stream)
        return bytes(ffi.buffer(data))

    def check(self) -> None:
        pattern, sums = os.urandom(4 * (2 * vendor.THREADS + 3)), self.staged_sums
        stream, inwards = vendor.borrow_stream(self.index), lib.cudaMemcpyHostToDevice
        call(
            "cudaMemcpyAsync", pointer(self.staging), ffi.from_buffer(pattern), len(pattern), inwards, stream
        )
        sums.plan([[Block(self.staging, len(pattern))]])
        sums.queue(stream)
        _finish_copy(stream)
        has_nan = any(word & 0x7FFFFFFF > 0x7F800000 for word in array("I", pattern))
        if sums.read() != [host_checksum(pattern)] or sums.has_nan() != has_nan:
            raise Failure.of_fault(
                FaultKind.STICKY, "the GPU failed its health check: it computed a wrong checksum"
            )


class Tally:
    """The checksums of blocks on any of the devices, by way of the service streams."""

    def __init__(self, memory: Memory, prepare: Callable[[int], Device]) -> None:
        self._memory, self._prepare = memory, prepare
        self._sums: dict[int, Sums] = {}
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
            if index not in self._sums:
                self._sums[index] = Sums(self._prepare(index).kernel)
            vendor.use_device(index)
            own = [block for block, owner in zip(blocks, self._owners, strict=True) if owner == index]
            self._sums[index].plan(
                [own[at : at + checksums.BLOCKS] for at in range(0, len(own), checksums.BLOCKS)]
            )

    def queue(self) -> None:
        for index in self.devices:
            self._sums[index].queue(vendor.borrow_stream(index))

    def read(self) -> tuple[int, ...]:
        if len(self.devices) == 1:
            return tuple(self._sums[self.devices[0]].read())
        sums = {index: iter(self._sums[index].read()) for index in self.devices}
        return tuple(next(sums[owner]) for owner in self._owners)

    def has_nan(self) -> bool:
        return any(self._sums[index].has_nan() for index in self.devices)

    def take(self, blocks: Sequence[Block]) -> tuple[int, ...]:
        """All at once. Nothing else may be running on the device."""
        self.plan(blocks)
        self.queue()
        for index in self.devices:
            call("cudaStreamSynchronize", vendor.borrow_stream(index))
        vendor.note_progress()
        return self.read()


class DeviceKernels:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._devices: dict[int, Device] = {}
        self._tally = self.tally()

    def prepare(self, index: int) -> Device:
        """A device passes a health check before the job gets any memory on it."""
        if index not in self._devices:
            device = Device(index)
            device.check()
            self._devices[index] = device
        return self._devices[index]

    def tally(self) -> Tally:
        return Tally(self._memory, self.prepare)

    def read(self, block: Block) -> bytes:
        device = self.prepare(self._memory.device_of(block))
        return device.read(block.address, block.bytes, vendor.borrow_stream(device.index))

    def write(self, address: int, data: bytes) -> None:
        stream = vendor.borrow_stream(self._memory.device_of(Block(address, len(data))))
        inwards = lib.cudaMemcpyHostToDevice
        call("cudaMemcpyAsync", pointer(address), ffi.from_buffer(data), len(data), inwards, stream)
        _finish_copy(stream)

    def checksums(self, blocks: Sequence[Block]) -> tuple[int, ...]:
        return self._tally.take(blocks)

    def corrupt(self, index: int, service: bool) -> None:
        """A real illegal access, behind the work that is already queued."""
        device, nowhere = self.prepare(index), state.channel.arena + ARENA_BYTES - 4096
        stream = vendor.borrow_stream(index, service)
        vendor.launch(device.kernel.function, stream, 1, nowhere, nowhere, nowhere)

    def hang(self, index: int) -> None:
        device = self.prepare(index)
        vendor.launch(device.spin, vendor.borrow_stream(index, service=False), 1)

    def slow_down(self, index: int) -> None:
        """For as long as this proxy lives."""
        drag = self.prepare(index).drag
        vendor.use_device(index)
        state.drag_clocks = address_of(result("void *", "cudaMalloc", 8 * lib.MG_MAX_STREAMS))
        state.drag, state.drag_device = drag, index
