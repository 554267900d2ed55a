"""The vendor's C interfaces through ctypes, for scenarios that need no PyTorch."""

import ctypes
import os
import subprocess
import sys
import time
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

from mulligan_sim import machine

INVALID_VALUE, OUT_OF_MEMORY, ECC, INVALID_HANDLE, NOT_FOUND, NOT_READY = 1, 2, 214, 400, 500, 600
ILLEGAL_ADDRESS, LAUNCH_FAILURE, NOT_SUPPORTED = 700, 719, 801
NCCL_SYSTEM, NCCL_INVALID_ARGUMENT, NCCL_INVALID_USAGE, NCCL_REMOTE, NCCL_IN_PROGRESS = 2, 4, 5, 6, 7
MIB = 1 << 20
FOLDER = Path(os.environ["MULLIGAN_SIM_FOLDER"])

_library = ctypes.CDLL(str(machine.LIBRARY))
_PTX = b""".version 8.0
.target sm_80
.visible .entry mulligan_checksum(.param .u64 pieces, .param .u64 sums) { ret; }
.visible .entry mulligan_spin() { ret; }
.visible .entry compiled(.param .u8 a, .param .align 16 .b8 b[24], .param .f32 c) { ret; }
"""


def status(name, *arguments):
    return getattr(_library, name)(*(c_uint64(a % 2**64) if type(a) is int else a for a in arguments))


def call(name, *arguments):
    result = status(name, *arguments)
    assert result == 0, f"{name} returned {result}"


def make(name, *arguments):
    """Calls a function whose first parameter receives a handle or an address."""
    made = c_void_p()
    call(name, byref(made), *arguments)
    return made.value


def new_stream(blocking=False):
    return make("cudaStreamCreateWithPriority", int(not blocking), 0)


def upload(data):
    address = make("cudaMalloc", len(bytes(data)))
    call("cudaMemcpy", address, bytes(data), len(bytes(data)), 1)
    return address


def download(address, size, stream=0):
    buffer = ctypes.create_string_buffer(size)
    call("cudaMemcpyAsync", buffer, address, size, 4, stream)
    return buffer.raw


def kernel(name):
    return make("cuModuleGetFunction", make("cuModuleLoadData", _PTX), name.encode())


def launch(function, *arguments, blocks=1, shared=0, stream=0):
    values = [(c_uint64 * 4)(argument) for argument in arguments]
    pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
    return status("cuLaunchKernel", function, blocks, 1, 1, 32, 1, 1, shared, stream, pointers, 0)


def layout(function):
    found, offset, size = [], c_size_t(), c_size_t()
    while status("cuFuncGetParamInfo", function, len(found), byref(offset), byref(size)) == 0:
        found.append((offset.value, size.value))
    return found


def until(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.001)
    return result


def sabotage(how, gpu):
    subprocess.run([sys.executable, "-m", "mulligan_sim.sabotage", FOLDER, how, str(gpu)], check=True)


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def unique_id():
    made = UniqueId()
    call("ncclGetUniqueId", byref(made))
    return made


def settle(communicator):
    """Polls a non-blocking communicator until it is no longer in progress, and returns its state."""
    state = c_int()

    def settled():
        call("ncclCommGetAsyncError", communicator, byref(state))
        return state.value != NCCL_IN_PROGRESS

    until(settled)
    return state.value


def join(identity, rank, size, device=None):
    call("cudaSetDevice", rank if device is None else device)
    size_magic_version_blocking = (c_int * 64)(256, 0, 0xCAFEBEEF, 23007, 0)
    communicator = c_void_p()
    result = status(
        "ncclCommInitRankConfig", byref(communicator), size, identity, rank, size_magic_version_blocking
    )
    assert result == NCCL_IN_PROGRESS
    return communicator.value


def in_another_process(name, *arguments, **options):
    """Starts another function of the running scenario file."""
    return subprocess.Popen([sys.executable, sys.argv[0], name, *map(str, arguments)], text=True, **options)


def run_scenario(scenarios):
    scenarios[sys.argv[1]](*sys.argv[2:])
