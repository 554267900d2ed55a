"""What the proxy counts on the driver and NCCL to do, asked of them directly. Each prints what it saw."""

import ctypes
import importlib.metadata
import json
import os
import platform
import struct
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pynvml

import mulligan.proxy
from mulligan._native import ffi, lib
from mulligan.channel import ARENA_BYTES, address_of, map_file
from mulligan.hardware import vendor
from mulligan.hardware.vendor import VendorError, call, quietly, result, status
from mulligan.hardware.worker import await_file, publish

_ARENA = 8 * ARENA_BYTES  # the shim's first choice
_RESERVATIONS = 8
_PATTERN_BYTES = 1 << 16
_MORE_THAN_A_QUEUE_HOLDS = 4096
_QUEUE_SECONDS = 1.0
_CUDA_MEMCPY_DEFAULT, _NCCL_SUM = 4, 0


def _expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise VendorError(otherwise)


def _poll(pending: int, ask: Callable[[], int]) -> int:
    while (code := ask()) == pending:
        time.sleep(0.0005)
    return code


class _Device:
    def __init__(self) -> None:
        call("cudaSetDevice", 0)
        self.stream = result("cudaStreamCreateWithPriority", lib.cudaStreamNonBlocking, 0)

    def finish(self) -> int:
        """As the proxy waits: by polling an event."""
        event = result("cudaEventCreateWithFlags", 0)
        code = status("cudaEventRecord", event, self.stream)
        return code or _poll(vendor.NOT_READY, lambda: quietly("cudaEventQuery", event))

    def copy(self, target: Any, source: Any, size: int) -> None:
        call("cudaMemcpyAsync", target, source, size, _CUDA_MEMCPY_DEFAULT, self.stream)
        code = self.finish()
        _expect(not code, f"the device reported error {code}")

    def holding(self, data: bytes) -> int:
        address = result("cudaMalloc", len(data))
        self.copy(address, data, len(data))
        return address

    def read(self, address: int, size: int) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        self.copy(buffer, address, size)
        return buffer.raw

    def start_checksum(self, address: int, size: int) -> int:
        """With the proxy's own kernel. Returns where the sum will be."""
        ptx = Path(mulligan.proxy.__file__).with_name("instruments.ptx").read_bytes()
        function = result("cuModuleGetFunction", result("cuModuleLoadData", ptx), b"mulligan_checksum")
        _expect(_layout(function) == [(0, 8), (8, 8), (16, 8)], "cuFuncGetParamInfo gave a wrong layout")
        pieces, total = self.holding(struct.pack("4Q", address, size, 0, 0)), self.holding(bytes(16))
        values = [ctypes.c_uint64(word) for word in (pieces, total, total + 8)]
        arguments = (ctypes.c_void_p * 3)(*map(ctypes.addressof, values))
        call("cuLaunchKernel", function, 1, 1, 1, 256, 1, 1, 0, self.stream, arguments, 0)
        return total

    def expect_to_see(self, address: int, data: bytes) -> None:
        total = int.from_bytes(self.read(self.start_checksum(address, len(data)), 8), "little")
        _expect(total == lib.mg_checksum(data, len(data)), "a kernel did not see the bytes that were written")


def _layout(function: int) -> list[tuple[int, int]]:
    found: list[tuple[int, int]] = []
    offset, size = ctypes.c_size_t(), ctypes.c_size_t()
    while not (
        code := status("cuFuncGetParamInfo", function, len(found), *map(ctypes.byref, (offset, size)))
    ):
        found.append((offset.value, size.value))
    _expect(code == lib.cudaErrorInvalidValue, f"cuFuncGetParamInfo returned {code} past the last parameter")
    return found


def machine() -> None:
    vendor.load()
    cuda, nccl = result("cuDriverGetVersion"), result("ncclGetVersion")
    _expect(cuda >= 13000, f"the driver is for CUDA {cuda // 1000}, and Mulligan needs one for CUDA 13")
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    try:
        xids = pynvml.nvmlDeviceGetSupportedEventTypes(gpu) & pynvml.nvmlEventTypeXidCriticalError
    except pynvml.NVMLError:
        xids = 0
    print(
        f"{pynvml.nvmlDeviceGetName(gpu)}, CUDA {cuda // 1000}.{cuda % 1000 // 10},"
        f" NCCL {nccl // 10000}.{nccl // 100 % 100}.{nccl % 100},"
        f" torch {importlib.metadata.version('torch')},"
        f" Python {platform.python_version()}, {'' if xids else 'no '}Xid events"
    )


def addresses() -> None:
    """Before there is a context, as in a proxy."""
    vendor.load()
    given = []
    for _ in range(_RESERVATIONS):
        given.append(result("cuMemAddressReserve", ARENA_BYTES, lib.MG_GRANULE, _ARENA, 0))
        call("cuMemAddressFree", given[-1], ARENA_BYTES)
    _expect(_ARENA in given, f"the driver gave {given[0]:#x} in place of {_ARENA:#x}")
    while (got := result("cuMemAddressReserve", ARENA_BYTES, lib.MG_GRANULE, _ARENA, 0)) != _ARENA:
        call("cuMemAddressFree", got, ARENA_BYTES)
    device = _Device()
    location = {"type": lib.CU_MEM_LOCATION_TYPE_DEVICE, "id": 0}
    wanted = ffi.new(
        "CUmemAllocationProp *", {"type": lib.CU_MEM_ALLOCATION_TYPE_PINNED, "location": location}
    )
    access = ffi.new("CUmemAccessDesc *", {"location": location})
    access.flags = lib.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    for address in (_ARENA, _ARENA + ARENA_BYTES - lib.MG_GRANULE, _ARENA):
        handle = result("cuMemCreate", lib.MG_GRANULE, address_of(wanted), 0)
        call("cuMemMap", address, lib.MG_GRANULE, 0, handle, 0)
        call("cuMemRelease", handle)
        call("cuMemSetAccess", address, lib.MG_GRANULE, address_of(access), 1)
        pattern = os.urandom(_PATTERN_BYTES)
        device.copy(address, pattern, len(pattern))
        _expect(device.read(address, len(pattern)) == pattern, "mapped memory did not keep its bytes")
        call("cuMemUnmap", address, lib.MG_GRANULE)
    print(
        f"{ARENA_BYTES >> 40} TiB at {_ARENA:#x} in {given.count(_ARENA)} of {len(given)} tries;"
        " both ends can be mapped"
    )


def modules() -> None:
    vendor.load()
    device, pattern = _Device(), os.urandom(_PATTERN_BYTES)
    device.expect_to_see(device.holding(pattern), pattern)
    print("the proxy's PTX loads, tells its parameters, and computes the host's checksum")


def pinned() -> None:
    vendor.load()
    device, pattern = _Device(), os.urandom(_PATTERN_BYTES)
    file = os.memfd_create("probe")
    os.ftruncate(file, len(pattern))
    shared = map_file(file, len(pattern))
    call("cudaHostRegister", shared, len(pattern), lib.cudaHostRegisterPortable | lib.cudaHostRegisterMapped)
    device.copy(shared, device.holding(pattern), len(pattern))
    _expect(os.pread(file, len(pattern), 0) == pattern, "a download did not reach the shared file")
    device.expect_to_see(shared, pattern)
    call("cudaHostUnregister", shared)
    print("shared memory can be pinned, and kernels read it at the host's address")


def sticky() -> None:
    vendor.load()
    device = _Device()
    device.start_checksum(_ARENA, _PATTERN_BYTES)
    seen = device.finish(), status("cudaGetLastError") and status("cudaStreamQuery", 0)
    _expect(seen == (lib.cudaErrorIllegalAddress,) * 2, f"an illegal access showed as the errors {seen}")
    print("an illegal access shows in a polled event, and sticks")


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * ffi.sizeof("ncclUniqueId")),)


def _settle(communicator: int) -> None:
    def state() -> int:
        code = ctypes.c_int()
        return quietly("ncclCommGetAsyncError", communicator, ctypes.byref(code)) or code.value

    code = _poll(vendor.NCCL_IN_PROGRESS, state)
    _expect(not code, f"the communicator reported error {code}")


def _join(rank: int) -> int:
    if rank == 0:
        call("ncclGetUniqueId", ctypes.byref(made := _UniqueId()))
        publish(Path("id"), bytes(made))
    await_file(Path("id"))
    config = ffi.new("ncclConfig_t *", lib.mg_default_config)
    config.version, config.blocking = min(config.version, result("ncclGetVersion")), 0
    unique_id = _UniqueId.from_buffer_copy(Path("id").read_bytes())
    communicator = result("ncclCommInitRankConfig", 2, unique_id, rank, address_of(config))
    _settle(communicator)
    return communicator


def abort() -> None:
    """Rank 0 is left alone in a collective, with a thread blocked behind it, and another thread aborts."""
    vendor.load()
    device, rank = _Device(), int(os.environ["RANK"])
    communicator, value, later = _join(rank), device.holding(bytes([rank + 1])), device.holding(bytes(1))

    def all_reduce() -> None:
        call("ncclAllReduce", value, value, 1, lib.ncclUint8, _NCCL_SUM, communicator, device.stream)
        _settle(communicator)

    def in_a_thread(work: Callable[[], object]) -> threading.Thread:
        thread = threading.Thread(target=lambda: (quietly("cudaSetDevice", 0), work()), daemon=True)
        thread.start()
        return thread

    def fill_queue() -> None:
        for _ in range(_MORE_THAN_A_QUEUE_HOLDS):
            quietly("cudaMemsetAsync", later, 1, 1, device.stream)

    call("cudaMemsetAsync", later, 0, 1, device.stream)  # its first use may wait for the device
    all_reduce()
    _expect(device.read(value, 1) == bytes([3]), "the sum of two ranks is wrong")
    if rank == 1:
        await_file(Path("aborting"))
        call("ncclCommAbort", communicator)
        return
    all_reduce()
    _expect(status("cudaStreamQuery", device.stream) == vendor.NOT_READY, "half a collective finished")
    filler = in_a_thread(fill_queue)
    filler.join(_QUEUE_SECONDS)
    was_full, start = filler.is_alive(), time.monotonic()
    Path("aborting").touch()
    in_a_thread(lambda: status("ncclCommAbort", communicator)).join()
    filler.join()
    _expect(device.read(later, 1) == bytes([1]), "the work behind an aborted collective did not run")
    queue = "a full launch queue" if was_full else "queued work"
    print(f"a hung collective with {queue} behind it was aborted in {time.monotonic() - start:.2f} s")


def layouts(folder: str, target: str) -> None:
    """Asks the driver about the kernels that `catalog.copy_out` has put in the folder."""
    vendor.load()
    _Device()
    found: dict[str, list[tuple[int, int]]] = {}
    for image, names in json.loads(Path(folder, "kernels.json").read_text()).items():
        module = result("cuModuleLoadData", Path(folder, image).read_bytes())
        found |= {name: _layout(result("cuModuleGetFunction", module, name.encode())) for name in names}
    rows = (f"{json.dumps(name)}: {json.dumps(found[name])}" for name in sorted(found))
    Path(target).write_text("{\n" + ",\n".join(rows) + "\n}\n")
    print(f"{len(found)} kernels")
