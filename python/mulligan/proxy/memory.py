"""Device memory at the addresses that the shim chose."""

import bisect
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from mulligan._native import ffi, lib
from mulligan.protocol.channel import ARENA_BYTES, map_file, pointer, reserve
from mulligan.protocol.points import Block, Objects, Segment
from mulligan.proxy import vendor
from mulligan.proxy.vendor import Failure, Fatal, VendorError, call, check, result, state


class Memory:
    def __init__(self, pinned_file: int) -> None:
        self.segments: dict[int, Segment] = {}
        """As of the cursor. More may be mapped: the trainer allocates ahead of it."""
        self.peers: frozenset[tuple[int, int]] = frozenset()
        self.unmappings = 0
        self._mapped: list[Segment] = []  # sorted
        self._mapped_bytes = [0] * lib.MG_MAX_DEVICES
        self._exposed: dict[int, int] = {}
        self._properties: dict[int, Any] = {}
        self._spares: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        self._pinned_file = pinned_file

    def segment_of(self, block: Block) -> Segment | None:
        """The segment that the block starts in, if all of it is mapped. A block may span several."""
        first = bisect.bisect(self._mapped, (block.address + 1,)) - 1
        end = block.address
        for index in range(first, len(self._mapped)) if first >= 0 else ():
            segment = self._mapped[index]
            if segment.address > end:
                break
            end = segment.address + segment.bytes
            if block.address + block.bytes <= end:
                return self._mapped[first]
        return None

    def device_of(self, block: Block) -> int:
        segment = self.segment_of(block)
        if segment is None:
            raise Failure.unproven(f"the memory at {block.address:#x} is not mapped")
        return segment.device

    def devices_of(self, blocks: Iterable[Block]) -> list[int]:
        """A quicker `device_of` for many blocks, since most lie within one segment."""
        starts, found = [segment.address for segment in self._mapped], []
        for block in blocks:
            index = bisect.bisect(starts, block.address) - 1
            start, size, device = self._mapped[index] if index >= 0 else (0, 0, 0)
            found.append(device if block.address + block.bytes <= start + size else self.device_of(block))
        return found

    def map(self, segment: Segment) -> None:
        if self.segment_of(Block(segment.address, segment.bytes)) == segment:
            return
        spares = self._spares[segment.bytes, segment.device]
        vendor.use_device(segment.device)
        handle = spares.pop() if spares else self._create(segment.bytes, segment.device)
        try:
            call("cuMemMap", segment.address, segment.bytes, 0, handle, 0)
        finally:
            call("cuMemRelease", handle)  # the mapping keeps the memory
        bisect.insort(self._mapped, segment)
        self._count(segment.device, segment.bytes)
        readers = [segment.device, *(device for device, peer in self.peers if peer == segment.device)]
        try:
            self._grant(segment, readers)
        except VendorError:  # page tables take memory too, and the shim will hand the address out again
            self._unmap(segment)
            raise
        vendor.note_progress()

    def keep_spare(self, size: int, device: int, wanted: bool) -> None:
        """Takes or gives back memory that the trainer has been promised, and has not yet mapped."""
        spares = self._spares[size, device]
        vendor.use_device(device)
        if wanted:
            spares.append(self._create(size, device))
        elif spares:
            call("cuMemRelease", spares.pop())

    def allocate(self, segment: Segment) -> None:
        self.map(segment)
        self.segments[segment.address] = segment

    def free(self, address: int) -> None:
        """Nothing can be using it: the shim has logged a wait for all earlier work."""
        check(lib.mg_forget_lender(address))
        if address in self._exposed:
            call("cudaHostUnregister", pointer(address))
            reserve(self._exposed.pop(address), at=address)
        elif address in self.segments:
            check(lib.mg_finish_message_copies())
            self._unmap(self.segments.pop(address))

    def expose(self, block: Block) -> None:
        """Lets kernels reach a pinned allocation, at the address that it has in the trainer."""
        map_file(self._pinned_file, block.bytes, block.address, block.address - state.arena - ARENA_BYTES)
        flags = lib.cudaHostRegisterPortable | lib.cudaHostRegisterMapped
        call("cudaHostRegister", pointer(block.address), block.bytes, flags)
        self._exposed[block.address] = block.bytes

    def allow_peer(self, device: int, peer: int) -> None:
        self.peers |= {(device, peer)}
        for segment in self._mapped:
            if segment.device == peer:
                self._grant(segment, [device])

    def restore(self, objects: Objects) -> None:
        """The device must be idle. What stays mapped keeps its contents."""
        check(lib.mg_finish_message_copies())
        for segment in set(self._mapped) - set(objects.segments):
            self._unmap(segment)
        self.segments = {}
        for segment in objects.segments:
            self.allocate(segment)
        for device, peer in objects.peers - self.peers:
            self.allow_peer(device, peer)

    def _create(self, size: int, device: int) -> int:
        return int(result("uint64_t", "cuMemCreate", size, self._allocation(device), 0))

    def _unmap(self, segment: Segment) -> None:
        call("cuMemUnmap", segment.address, segment.bytes)
        self._mapped.remove(segment)
        self._count(segment.device, -segment.bytes)
        self.unmappings += 1

    def _count(self, device: int, change: int) -> None:
        self._mapped_bytes[device] += change
        state.channel.mapped_bytes[device] = self._mapped_bytes[device]
        state.channel.peak_bytes = max(state.channel.peak_bytes, self._mapped_bytes[device])

    def _allocation(self, device: int) -> Any:
        if device not in self._properties:
            wanted = ffi.new("CUmemAllocationProp *")
            wanted.type = lib.CU_MEM_ALLOCATION_TYPE_PINNED
            wanted.location = lib.CU_MEM_LOCATION_TYPE_DEVICE, lib.mg_ordinal(device)
            # Memory from cudaMalloc can be registered with a network card, and NCCL counts on that.
            attribute = lib.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
            wanted.allocFlags.gpuDirectRDMACapable = result("int", "cuDeviceGetAttribute", attribute, device)
            unit = result(
                "size_t", "cuMemGetAllocationGranularity", wanted, lib.CU_MEM_ALLOC_GRANULARITY_MINIMUM
            )
            if lib.MG_GRANULE % unit:
                raise Fatal(
                    f"this GPU maps memory in units of {unit} bytes, and Mulligan needs 2 MiB or less"
                )
            self._properties[device] = wanted
        return self._properties[device]

    def _grant(self, segment: Segment, devices: Iterable[int]) -> None:
        for device in devices:
            access = ffi.new("CUmemAccessDesc *")
            access.location = lib.CU_MEM_LOCATION_TYPE_DEVICE, lib.mg_ordinal(device)
            access.flags = lib.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            call("cuMemSetAccess", segment.address, segment.bytes, access, 1)
