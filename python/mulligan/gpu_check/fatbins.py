"""Finds real modules to load, among PyTorch's own. It reads only the headers of their containers."""

import importlib.util
import mmap
import struct
from collections.abc import Iterator
from pathlib import Path

_START = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # the magic number, the version and the header's size
_HEADER_BYTES = 16
_ENTRY = struct.Struct("<H2xIQ12xI24xQ")  # kind, header size, size, architecture, size once decompressed
_MACHINE_CODE = 2


def _code_bytes(fatbin: bytes, architecture: int) -> list[int]:
    sizes, at = [], _HEADER_BYTES
    while at + _ENTRY.size <= len(fatbin):
        kind, header_bytes, size, target, plain_size = _ENTRY.unpack_from(fatbin, at)
        if kind == _MACHINE_CODE and target // 10 == architecture // 10 and target <= architecture:
            sizes.append(plain_size or size)
        at += max(header_bytes + size, 1)
    return sizes


def of_pytorch(architecture: int) -> Iterator[tuple[bytes, int]]:
    """Each that has one image for this architecture, with the size of that."""
    torch = importlib.util.find_spec("torch")
    assert torch and torch.origin
    with (
        Path(torch.origin).with_name("lib").joinpath("libtorch_cuda.so").open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as library,
    ):
        end = 0
        while (start := library.find(_START, end)) >= 0:
            end = start + _HEADER_BYTES + struct.unpack_from("<Q", library, start + len(_START))[0]
            fatbin = library[start:end]
            if len(sizes := _code_bytes(fatbin, architecture)) == 1:
                yield fatbin, sizes[0]
