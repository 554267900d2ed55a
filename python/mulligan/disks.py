"""Which folders are really on a disk."""

import os
from pathlib import Path

_IN_MEMORY = ("tmpfs", "ramfs")


def is_in_memory(path: Path) -> bool:
    device = path.stat().st_dev
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        mount, _, source = line.partition(" - ")
        if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            return source.split()[0] in _IN_MEMORY
    return False


def local_disk() -> Path | None:
    """Where a scheduler puts a job's scratch files, or else the system's place for large ones."""
    for name in (os.environ.get("TMPDIR"), "/var/tmp", "/tmp"):
        if name and os.path.isdir(name) and os.access(name, os.W_OK) and not is_in_memory(Path(name)):
            return Path(name).resolve()
    return None
