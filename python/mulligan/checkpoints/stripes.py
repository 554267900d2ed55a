"""A data file is stored as 16 stripes and their parity, each a file on the disk.

Checkpoints share data files, so one bad block could spoil them all. But any one of the 17 is the exclusive or
of the others, and its checksum tells which one to rebuild. Whatever is added to a data file is cut into 16
equal pieces, which go to the same offset of each stripe.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mulligan.host import disks
from mulligan.host.memory import MIB

STRIPES = 16
_SUFFIXES = (*(f".{index:02}.bin" for index in range(STRIPES)), ".parity.bin")
_NAME = re.compile(rf"(\w+/[\w-]+)({'|'.join(map(re.escape, _SUFFIXES))})")
_FLUSH_BYTES = 4 * MIB  # of each stripe


def names_of(data_file: str) -> list[str]:
    """Its stripes, and last their parity."""
    return [data_file + suffix for suffix in _SUFFIXES]


def others_of(name: str) -> list[str]:
    """The files from which this one can be rebuilt, if any. Names are relative to the checkpoint."""
    found = _NAME.fullmatch(name)
    return [each for each in names_of(found[1]) if each != name] if found else []


def piece_bytes(size: int) -> int:
    return -(-size // STRIPES)


def read_into(data_file: Path, offset: int, data: memoryview) -> None:
    """All of what was added at that offset."""
    piece = piece_bytes(len(data))
    for start, name in zip(range(0, len(data), piece), names_of(str(data_file)), strict=False):
        disks.read_into(name, offset, data[start : start + piece])


def rebuilt(others: list[Path], size: int) -> Iterator[memoryview]:
    for offset in range(0, size, MIB):
        pieces = np.empty((len(others), min(MIB, size - offset)), np.uint8)
        for path, piece in zip(others, pieces, strict=True):
            disks.read_into(path, offset, piece.data)
        yield np.bitwise_xor.reduce(pieces).data


class Writer:
    """The files are made on first use, and hashed as they are written."""

    def __init__(self, data_file: Path) -> None:
        self.path, self._closing = data_file, contextlib.ExitStack()
        self._files: list[BinaryIO] = []
        self._hashes = [hashlib.sha256() for _ in _SUFFIXES]
        self._size = self._flushed = 0

    def add(self, data: memoryview) -> int:
        """Returns its offset."""
        if not self._files:
            paths = map(Path, names_of(str(self.path)))
            self._files = [self._closing.enter_context(disks.create(path)) for path in paths]
        whole = np.frombuffer(data, np.uint8)
        if lacking := -len(data) % STRIPES:
            whole = np.concatenate((whole, np.zeros(lacking, np.uint8)))
        pieces = whole.reshape(STRIPES, -1)
        parity = np.bitwise_xor.reduce(pieces)
        for file, sha256, piece in zip(self._files, self._hashes, (*pieces, parity), strict=True):
            sha256.update(piece.data)
            file.write(piece.data)
        offset, self._size = self._size, self._size + len(parity)
        if self._size - self._flushed >= _FLUSH_BYTES:
            self._flush()
        return offset

    def finish(self) -> dict[str, str]:
        """Syncs the files, and returns the SHA-256 of each by its name."""
        self._flush()
        for file in self._files:
            os.fsync(file.fileno())
        sums = (each.hexdigest() for each in self._hashes)
        return dict(zip(names_of(self.path.name), sums, strict=True)) if self._files else {}

    def close(self) -> None:
        self._closing.close()

    def _flush(self) -> None:
        """This starts the disk now, not at the sync, and spares the job's own files in the page cache."""
        for file in self._files:
            file.flush()
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self._flushed = self._size
