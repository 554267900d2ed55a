"""Loads the vendor's libraries, so that each name means the file that it means in the trainer."""

from collections.abc import Mapping

from mulligan._native import ffi, lib
from mulligan.job.machine import LIBRARIES
from mulligan.proxy.vendor import Fatal

_REQUIRED = ("libcuda.so.1", "libcudart.so.13")
# cuBLASLt and cuDNN compile some kernels at run time, and open the compiler by its bare name.
_OPTIONAL = ("libnvrtc.so.13", "libcublasLt.so.13", "libcublas.so.13", "libnccl.so.2")
# These are large, and many jobs never call them. Each is given with the one that must be loaded before it.
_ON_DEMAND = {
    "libcudnn.so.9": "",
    "libcufft.so.12": "",
    "libcusolver.so.12": "libcusparse.so.12",
    "libcusparse.so.12": "",
}


def load(libraries: Mapping[str, str]) -> None:
    """Besides LIBRARIES, `libraries` has their companions, which they will ask the loader for by name."""
    companions = [name for name in libraries if name not in LIBRARIES]
    for soname in (*_REQUIRED, *_OPTIONAL, *companions):
        complaint = lib.mg_load_library(soname.encode(), libraries[soname].encode())
        # A program that is not PyTorch may have no use for the others, and is told if it does.
        if complaint and soname in _REQUIRED:
            raise Fatal(f"the proxy cannot load {soname}: {ffi.string(complaint).decode()}")
    for soname, needed in _ON_DEMAND.items():
        first = libraries[needed].encode() if needed else ffi.NULL
        lib.mg_offer_library(soname.encode(), libraries[soname].encode(), first)
