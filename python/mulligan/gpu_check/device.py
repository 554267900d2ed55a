"""A context and a communicator, made straight on the vendor's libraries."""

import ctypes
import struct
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mulligan.proxy
from mulligan._native import ffi, lib
from mulligan.gpu_check import vendor
from mulligan.gpu_check.vendor import VendorError, call, quietly, result, status
from mulligan.gpu_check.worker import await_file, publish
from mulligan.protocol.channel import address_of

MEMCPY_DEFAULT, NCCL_SUM = 4, 0
_COMPUTE_CAPABILITY = (75, 76)


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise VendorError(otherwise)


def poll(pending: int, ask: Callable[[], int]) -> int:
    while (code := ask()) == pending:
        time.sleep(0.0005)
    return code


class Device:
    def __init__(self, index: int = 0) -> None:
        call("cudaSetDevice", index)
        self.stream = result("cudaStreamCreateWithPriority", lib.cudaStreamNonBlocking, 0)

    def finish(self) -> int:
        """As the proxy waits: by polling an event."""
        event = result("cudaEventCreateWithFlags", 0)
        code = status("cudaEventRecord", event, self.stream)
        return code or poll(vendor.NOT_READY, lambda: quietly("cudaEventQuery", event))

    def copy(self, target: Any, source: Any, size: int) -> None:
        call("cudaMemcpyAsync", target, source, size, MEMCPY_DEFAULT, self.stream)
        self.expect_to_finish()

    def expect_to_finish(self) -> None:
        code = self.finish()
        expect(not code, f"the device reported error {code}")

    def holding(self, data: bytes) -> int:
        address = result("cudaMalloc", len(data))
        self.copy(address, data, len(data))
        return address

    def read(self, address: int, size: int) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        self.copy(buffer, address, size)
        return buffer.raw

    def start_checksum(self, address: int, size: int) -> int:
        """Uses the proxy's own kernel. Returns where the checksum will be."""
        function = instrument("mulligan_checksum")
        expect(layout_of(function) == [(0, 8), (8, 8), (16, 8)], "cuFuncGetParamInfo gave a wrong layout")
        pieces, total = self.holding(struct.pack("4Q", address, size, 0, 0)), self.holding(bytes(16))
        values = [ctypes.c_uint64(word) for word in (pieces, total, total + 8)]
        arguments = (ctypes.c_void_p * 3)(*map(ctypes.addressof, values))
        call("cuLaunchKernel", function, 1, 1, 1, 256, 1, 1, 0, self.stream, arguments, 0)
        return total

    def expect_to_see(self, address: int, data: bytes) -> None:
        total = int.from_bytes(self.read(self.start_checksum(address, len(data)), 8), "little")
        expect(total == lib.mg_checksum(data, len(data)), "a kernel did not see the bytes that were written")


def architecture() -> int:
    major, minor = (result("cudaDeviceGetAttribute", attribute, 0) for attribute in _COMPUTE_CAPABILITY)
    return 10 * major + minor


def instrument(name: str) -> int:
    """One of the proxy's own kernels."""
    ptx = Path(mulligan.proxy.__file__).with_name("device_kernels.ptx").read_bytes()
    return result("cuModuleGetFunction", result("cuModuleLoadData", ptx), name.encode())


def layout_of(function: int) -> list[tuple[int, int]]:
    found: list[tuple[int, int]] = []
    offset, size = ctypes.c_size_t(), ctypes.c_size_t()
    while not (
        code := status("cuFuncGetParamInfo", function, len(found), *map(ctypes.byref, (offset, size)))
    ):
        found.append((offset.value, size.value))
    expect(code == lib.cudaErrorInvalidValue, f"cuFuncGetParamInfo returned {code} past the last parameter")
    return found


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * ffi.sizeof("ncclUniqueId")),)


def settle(communicator: int) -> None:
    def state() -> int:
        code = ctypes.c_int()
        return quietly("ncclCommGetAsyncError", communicator, ctypes.byref(code)) or code.value

    code = poll(vendor.NCCL_IN_PROGRESS, state)
    expect(not code, f"the communicator reported error {code}")


def join(rank: int) -> int:
    if rank == 0:
        call("ncclGetUniqueId", ctypes.byref(made := _UniqueId()))
        publish(Path("id"), bytes(made))
    await_file(Path("id"))
    config = ffi.new("ncclConfig_t *", lib.mg_default_config)
    config.version, config.blocking = min(config.version, result("ncclGetVersion")), 0
    unique_id = _UniqueId.from_buffer_copy(Path("id").read_bytes())
    communicator = result("ncclCommInitRankConfig", 2, unique_id, rank, address_of(config))
    settle(communicator)
    return communicator
