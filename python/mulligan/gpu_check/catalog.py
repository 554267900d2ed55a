"""Copies the kernels that a running trainer has used out of its catalog."""

import contextlib
import json
import os
from collections import defaultdict
from pathlib import Path

from mulligan._native import ffi, lib
from mulligan.protocol.channel import CHANNEL_BYTES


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
