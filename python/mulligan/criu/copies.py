"""Copies of the job's files: which to make, how they are stored, and how to tell that a file is unchanged."""

import contextlib
import errno
import hashlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from mulligan.criu.manifest import SavedFile
from mulligan.host import disks
from mulligan.host.memory import KIB, MIB

LARGEST_COPY = 16 * MIB
"""Of a larger file that only grows, just the length is kept. proxy/shim/changes.c has the same number."""
ALLOWANCE = 256 * MIB
_SAMPLES = 16
_SAMPLE_SIZE = 16 * KIB


class Allowance:
    """Which of the files that may be changed in place get a copy, for one checkpoint.

    `numpy.memmap` and LMDB open a dataset for writing although they only read it. So files that have not been
    written since the job began are copied only up to a total. For the others, the time of change tells a
    rewind whether it can go on: the first write through a mapping sets it, except in memory.
    """

    def __init__(self, began: int) -> None:
        self._began, self._left = began, ALLOWANCE

    def covers(self, path: str, status: os.stat_result) -> bool:
        if status.st_mtime_ns >= self._began or disks.is_in_memory(Path(path)):
            return True
        if fits := status.st_size <= self._left:
            self._left -= status.st_size
        return fits


def describe(path: str, status: os.stat_result, modified: int | None = None) -> SavedFile:
    mode = stat.S_IMODE(status.st_mode)
    return SavedFile(path, status.st_size, mode, status.st_uid, status.st_gid, None, [], modified)


def save(file: SavedFile, source_path: str, copy: Path) -> SavedFile:
    copy.touch(0o600)
    with open(source_path, "rb") as source, open(copy, "wb") as target:
        parts = list(extents(source, 0, file.size))
        for start, end in parts:
            source.seek(start)
            target.writelines(blocks(source, end - start))
    return file._replace(copy=copy.name, extents=parts)


def create(file: SavedFile, copy: Path) -> None:
    os.makedirs(os.path.dirname(file.path), exist_ok=True)
    with open(file.path, "xb") as target:
        fill(target, file, copy)


def fill(target: IO[bytes], file: SavedFile, copy: Path) -> None:
    with contextlib.suppress(PermissionError):  # Some file systems have no owners, or none for root.
        os.fchown(target.fileno(), file.owner, file.group)
    with contextlib.suppress(PermissionError):
        os.fchmod(target.fileno(), file.mode)
    unpack(file, copy, target)


def unpack(file: SavedFile, copy: Path, target: IO[bytes]) -> None:
    with open(copy, "rb") as source:
        for start, end in file.extents:
            target.seek(start)
            target.writelines(blocks(source, end - start))
    target.truncate(file.size)


def starts_with(path: Path, file: SavedFile, copy: Path) -> bool:
    with open(path, "rb") as present, open(copy, "rb") as past:
        if os.fstat(present.fileno()).st_size < file.size:
            return False
        for start, end in (*file.extents, (file.size, file.size)):
            if any(block.count(0) != len(block) for block in blocks(present, start - present.tell())):
                return False
            if any(present.read(len(block)) != block for block in blocks(past, end - start)):
                return False
    return True


def extents(file: IO[bytes], position: int, end: int) -> Iterator[tuple[int, int]]:
    try:
        while position < end and (start := file.seek(position, os.SEEK_DATA)) < end:
            position = min(end, file.seek(start, os.SEEK_HOLE))
            yield start, position
    except OSError as error:
        if error.errno != errno.ENXIO:  # ENXIO only means that the rest is a hole.
            raise


def blocks(file: IO[bytes], size: int) -> Iterator[bytes]:
    """The next `size` bytes, with zeros for any that another process has cut off meanwhile."""
    for done in range(0, size, MIB):
        wanted = min(MIB, size - done)
        yield file.read(wanted).ljust(wanted, b"\0")


def fingerprint(path: str | Path, size: int | None = None) -> str:
    """A hash of samples of the file, or of its first `size` bytes.

    It reads only samples, because PyTorch maps gigabytes. It leaves out timestamps, which differ between
    nodes.
    """
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size if size is None else size
        sha256 = hashlib.sha256()
        stride = max(_SAMPLE_SIZE, size // _SAMPLES)
        for offset in (*range(0, size, stride), max(0, size - _SAMPLE_SIZE)):
            sha256.update(os.pread(file.fileno(), min(_SAMPLE_SIZE, size - offset), offset))
    return f"{size}:{sha256.hexdigest()[:32]}"
