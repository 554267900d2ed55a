"""Finds the vendor functions that a trainer's libraries import, and that the shim does not stand in for."""

import functools
import mmap
import os
import re
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mulligan.calls.table import TABLE
from mulligan.host import processes

VENDOR = re.compile(
    r"(__)?cuda[A-Z]|cu[A-Z]|cu(blas|dnn|fft|solver|sparse|rand|pti)|nccl|nv(ml|rtc|shmem|Jit)"
)
# These run in the trainer as they are: compilers, texts and versions, and a profiler that finds no GPU.
LEFT_ALONE = re.compile(
    r"nvrtc|nvJit|cupti|cudnnGetLastErrorString$|nvshmem(_info_get_version|id_init_status)$"
)
_VENDORS_OWN = re.compile(r"lib(cu(dart|blas|dnn|fft|file|solver|sparse|rand|pti)|nccl\.|nv(shmem|rtc|Jit))")
_DYNAMIC_SYMBOLS = 11
_SECTION = struct.Struct("<4xI16xQQI20x")  # type, offset, size and link
_SYMBOL = np.dtype(
    {"names": ["name", "section"], "formats": ["<u4", "<u2"], "offsets": [0, 6], "itemsize": 24}
)


class Symbols(NamedTuple):
    imported: set[str]
    defined: set[str]


def _tables(path: str) -> tuple[bytes, bytes]:
    """A 64-bit ELF file's dynamic symbols, and their strings."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        start, count = struct.unpack_from("<40xQ12xH", data) if data[:5] == b"\x7fELF\2" else (0, 0)
        sections = [_SECTION.unpack_from(data, start + index * _SECTION.size) for index in range(count)]
        for kind, offset, size, link in sections:
            if kind == _DYNAMIC_SYMBOLS:
                _, at, length, _ = sections[link]
                return data[offset : offset + size], data[at : at + length]
    return b"", b""


@functools.cache
def vendor_symbols(path: str) -> Symbols:
    found = Symbols(set(), set())
    try:
        table, strings = _tables(path)
        symbols, letters = np.frombuffer(table, _SYMBOL), np.frombuffer(strings + b"\0", np.uint8)
        # PyTorch's libraries have a hundred thousand of C++'s, which all begin with _Z.
        for at, section in symbols[letters[symbols["name"] + 1] != ord("Z")].tolist():
            if VENDOR.match(name := os.fsdecode(strings[at : strings.index(0, at)])):
                (found.defined if section else found.imported).add(name)
    except (OSError, ValueError, IndexError, struct.error):  # deleted since, or no library after all
        pass
    return found


def unserved(pid: int) -> dict[str, str]:
    """Each with a library that imports it. The shim is among those that the process has loaded."""
    paths = sorted(processes.mapped_files(pid, only_code=True))
    if not processes.mapped_files(pid):  # it has ended, so the list may stop short of the shim
        return {}
    libraries = {each: vendor_symbols(each) for each in paths if not _VENDORS_OWN.match(Path(each).name)}
    served = set(TABLE.host_only).union(*(symbols.defined for symbols in libraries.values()))
    return {
        name: path
        for path, symbols in libraries.items()
        for name in sorted(symbols.imported - served)
        if not LEFT_ALONE.match(name)
    }
