"""The vendor's libraries through ctypes. Every call goes to standard error first, as the probe's trace."""

import ctypes
import importlib.util
import os
from pathlib import Path
from typing import Any

NOT_READY, NCCL_IN_PROGRESS = 600, 7
_IN_WHEELS = ("libcudart.so.13", "libnccl.so.2")


class VendorError(Exception):
    pass


def bind(*more: str) -> None:
    """PyTorch's own copies, bound as it binds them."""
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    wheels = importlib.util.find_spec("nvidia")
    roots = list(wheels.submodule_search_locations or ()) if wheels else []
    for soname in (*_IN_WHEELS, *more):
        found = (str(path) for root in roots for path in Path(root).glob(f"*/lib/{soname}"))
        ctypes.CDLL(next(found, soname), ctypes.RTLD_GLOBAL)


def load() -> None:
    bind()
    call("cuInit", 0)


def quietly(name: str, *arguments: Any) -> int:
    """For polling, which would drown the trace."""
    wide = (ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments)
    return int(ctypes.CDLL(None)[name](*wide))


def status(name: str, *arguments: Any) -> int:
    shown = (hex(each) if isinstance(each, int) else "..." for each in arguments)
    os.write(2, f"{name}({', '.join(shown)})".encode())
    code = quietly(name, *arguments)
    os.write(2, f" = {code}\n".encode())
    return code


def call(name: str, *arguments: Any) -> None:
    code = status(name, *arguments)
    if code and not (name.startswith("nccl") and code == NCCL_IN_PROGRESS):
        raise VendorError(f"{name} returned {code}")


def result(name: str, *arguments: Any) -> int:
    """For a function whose first parameter is its result: a handle, an address, or a number from 0 up."""
    out = ctypes.c_uint64()
    call(name, ctypes.byref(out), *arguments)
    return out.value
