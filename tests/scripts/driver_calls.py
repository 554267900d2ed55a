"""The driver's interface on a recent GPU, through ctypes. The argument names the case."""

import ctypes
import os
import re
import sys
from collections import defaultdict
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

import nvidia
import torch

from mulligan.calls.table import TABLE

cuda = ctypes.CDLL(None)
INVALID_VALUE, INVALID_CLUSTER_SIZE = 1, 912
PTX = b""".version 8.0
.target sm_90
.visible .entry sim_traced_empty() { ret; }
.visible .entry mulligan_spin() { ret; }
"""


def say(text):
    sys.stdout.write(f"{text}\n")


def kernel(name):
    module, function = c_void_p(), c_void_p()
    assert cuda.cuModuleLoadData(byref(module), PTX) == 0
    assert cuda.cuModuleGetFunction(byref(function), module, name) == 0
    return function


def look_up(name, version):
    found = c_void_p()
    assert cuda.cuGetProcAddress_v2(name.encode(), byref(found), version, c_uint64(0), None) == 0
    return found.value


def function(name, version):
    return ctypes.CFUNCTYPE(c_int)(look_up(name, version))


def forms():
    """The parameters' types of each function's forms, by the version that brought the form."""
    header = next(
        path for root in nvidia.__path__ if (path := Path(root, "cu13/include/cudaTypedefs.h")).exists()
    )
    found = defaultdict(dict)
    for name, version, parameters in re.findall(r"\*PFN_(\w+)_v(\d+)\)\((.*)\);", header.read_text()):
        found[name][int(version)] = re.sub(r"\w+(?=,|$)", "", parameters)
    return found


def entry_points():
    """The first form has the bare name, and the next ones end in _v2 and _v3."""
    served, checked = {*TABLE.hand_written, *TABLE.generated}, 0
    for name, by_version in forms().items():
        versions = sorted(by_version)
        symbols = [name, *(f"{name}_v{number + 1}" for number in range(1, len(versions)))]
        addresses = {
            ctypes.cast(cuda[symbol], c_void_p).value: by_version[version]
            for symbol, version in zip(symbols, versions, strict=True)
            if symbol in served
        }
        for version in versions if addresses else ():
            if (name, version) == ("cuGetProcAddress", 11030):  # no longer declared: `both_forms` calls it
                assert look_up(name, version) not in (None, *addresses)
            elif by_version[version] in addresses.values():
                assert addresses.get(look_up(name, version)) == by_version[version], (name, version)
            else:  # these had 32-bit addresses
                assert version < 3020 and look_up(name, version) is None, (name, version)
            checked += 1
    assert checked > 100


def both_forms():
    first, second, context, found = c_int(-1), c_int(-1), c_void_p(), c_void_p()
    values = torch.ones(4, device="cuda:1")
    assert cuda.cuDevicePrimaryCtxRetain(byref(context), 1) == 0 and torch.ones(1, device="cuda:0").item()
    assert function("cuCtxGetDevice", 12000)(byref(first)) == 0
    assert function("cuCtxGetDevice", 13000)(byref(second), context) == 0
    assert (first.value, second.value) == (0, 1)
    event = torch.cuda.default_stream(values.add_(1).device).record_event()
    assert function("cuCtxSynchronize", 13000)(context) == 0 and event.query()
    assert function("cuCtxSynchronize", 13000)(None) == 0 and torch.cuda.current_device() == 0
    # The older forms must not take what happens to be in the next register for an argument.
    assert function("cuCtxSynchronize", 12000)(c_void_p(8)) == 0
    assert function("cuGetProcAddress", 11030)(b"cuInit", byref(found), 2000, c_uint64(0), c_void_p(8)) == 0
    assert found.value == look_up("cuInit", 2000)


def versions():
    asked = cuda.cuDriverGetVersion, cuda.cudaDriverGetVersion, cuda.cudaRuntimeGetVersion
    numbers = [c_int() for _ in range(4)]
    for call, number in zip(
        [ctypes.CDLL("libnvidia-ml.so.1").nvmlSystemGetCudaDriverVersion_v2, *asked], numbers, strict=True
    ):
        assert call(byref(number)) == 0
    assert look_up("cuInit", numbers[1].value)
    say(" ".join(str(number.value) for number in numbers))


def encode(address, rows):
    space = ctypes.create_string_buffer(192)
    start = -ctypes.addressof(space) % 64
    shape = (c_uint64 * 2)(64, rows), (c_uint64 * 1)(256), (c_uint32 * 2)(16, 8), (c_uint32 * 2)(1, 1)
    assert cuda.cuTensorMapEncodeTiled(byref(space, start), 7, 2, c_void_p(address), *shape, 0, 0, 0, 0) == 0
    return space.raw[start : start + 128]


def heap_bytes():
    class Heap(ctypes.Structure):
        _fields_ = (("before", c_size_t * 7), ("in_use", c_size_t), ("after", c_size_t * 2))

    cuda.mallinfo2.restype = Heap
    return cuda.mallinfo2().in_use


def new_shapes():
    address = torch.ones(64, 64, device="cuda").data_ptr()
    first = encode(address, 1)
    for rows in range(2, 30_000):
        encode(address, rows)
    before = heap_bytes()
    for rows in range(30_000, 33_000):
        encode(address, rows)
    assert heap_bytes() - before < 3000 * 32
    assert encode(address, 1) == first != encode(address, 2)


def old_shapes():
    address = torch.ones(64, 64, device="cuda").data_ptr()
    for rows in 5 * list(range(1, 1001)):
        encode(address, rows)


def shapes_behind_work():
    """The proxy has no room to stage the last upload until the kernel ends, which it never does."""
    values, pageable = torch.empty(6 << 20, device="cuda"), torch.empty(2, 6 << 20)
    assert cuda.cuLaunchKernel(kernel(b"mulligan_spin"), 1, 1, 1, 1, 1, 1, 0, None, None, None) == 0
    for half in pageable:
        values.copy_(half, non_blocking=True)
    encode(values.data_ptr(), 8)
    say("ok")
    os._exit(0)


def beside_a_download():
    """The download never begins, and is larger than the proxy's staging memory."""
    values, pinned = torch.ones(10 << 20, device="cuda"), torch.empty(10 << 20, pin_memory=True)
    side = torch.cuda.Stream()
    stream = c_void_p(side.cuda_stream)
    assert cuda.cuLaunchKernel(kernel(b"mulligan_spin"), 1, 1, 1, 1, 1, 1, 0, stream, None, None) == 0
    with torch.cuda.stream(side):
        pinned.copy_(values, non_blocking=True)
    assert values[: 1 << 20].cpu().sum() == 1 << 20
    say("ok")
    os._exit(0)


def clusters():
    empty, count = kernel(b"sim_traced_empty"), c_int()

    def shape(blocks, cluster, shared=0):
        attribute = (c_uint32 * 18)(4, 0, cluster, 1, 1)
        config = (c_uint32 * 14)(blocks, 1, 1, 1024, 1, 1, shared)
        config[10:13] = *divmod(ctypes.addressof(attribute), 1 << 32)[::-1], 1
        config.attribute = attribute
        return config

    def launch(*arguments):
        return cuda.cuLaunchKernelEx(shape(*arguments), empty, None, None)

    assert [launch(8, 8), launch(6, 4), launch(16, 16)] == [0, INVALID_CLUSTER_SIZE, INVALID_CLUSTER_SIZE]
    assert cuda.cuFuncSetAttribute(empty, 14, 1) == 0 and launch(16, 16) == 0
    assert [cuda.cuFuncSetAttribute(empty, 8, size << 10) for size in (228, 227)] == [INVALID_VALUE, 0]
    assert launch(4, 2, 227 << 10) == 0
    assert cuda.cuOccupancyMaxActiveClusters(byref(count), empty, shape(2, 2, 227 << 10)) == 0
    assert count.value == 132 // 2 and torch.ones(1, device="cuda").item()


def shape_overrides():
    pack, shapes = c_void_p(), (c_void_p * 1)(ctypes.addressof(c_int()))
    assert cuda.cudnnBackendCreateDescriptor(16, byref(pack)) == 0
    cuda.cudnnBackendSetAttribute(pack, 1011, 6, c_uint64(1), shapes)


globals()[sys.argv[1]]()
say("ok")
