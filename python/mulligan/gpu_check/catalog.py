"""Finds real CUDA modules to test with: in a running trainer's catalog, and in PyTorch's library."""

import contextlib
import importlib.util
import json
import mmap
import os
import struct
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from mulligan._native import ffi, lib
from mulligan.protocol.channel import CHANNEL_BYTES

_START = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # the magic number, the version and the header's size
_HEADER_BYTES = 16
_ENTRY = struct.Struct("<H2xIQ12xI24xQ")  # kind, header size, size, architecture, size once decompressed
_MACHINE_CODE = 2


def _shared_file(pid: int, name: str) -> Path:
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(descriptor).startswith(f"/memfd:mulligan-{name} "):
                return descriptor
    raise FileNotFoundError(f"process {pid} has no {name}")


def copy_out(pid: int, folder: Path) -> None:
    """A file for each module, and `kernels.json` with the names of each one's kernels."""
    channel = ffi.from_buffer("mg_channel *", _shared_file(pid, "channel").read_bytes()[:CHANNEL_BYTES])
    catalog = _shared_file(pid, "catalog").read_bytes()
    names: dict[str, list[str]] = defaultdict(list)
    folder.mkdir()
    for entry in channel.kernels[1 : lib.MG_MAX_KERNELS]:
        if not entry.name_bytes:
            break
        image = f"module-{entry.image}"
        if image not in names:
            (folder / image).write_bytes(catalog[entry.image : entry.image + entry.image_bytes])
        names[image].append(catalog[entry.name : entry.name + entry.name_bytes].decode())
    (folder / "kernels.json").write_text(json.dumps(names))


def _code_bytes(fatbin: bytes, architecture: int) -> list[int]:
    sizes, at = [], _HEADER_BYTES
    while at + _ENTRY.size <= len(fatbin):
        kind, header_bytes, size, target, plain_size = _ENTRY.unpack_from(fatbin, at)
        if kind == _MACHINE_CODE and target // 10 == architecture // 10 and target <= architecture:
            sizes.append(plain_size or size)
        at += max(header_bytes + size, 1)
    return sizes


def pytorchs_modules(architecture: int) -> Iterator[tuple[bytes, int]]:
    """Each fatbin that has exactly one image for this architecture, with that image's size."""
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
