"""The undo log on disk.

It is a folder of intervals. One begins at each checkpoint and each restore, and holds `records.jsonl` and the
files that those name. A record is written before the change that it is for, and says how things were until
then. So the oldest record of a path since a checkpoint is its state at that checkpoint, whether or not the
change was made, and whatever has been undone since.
"""

import contextlib
import functools
import json
import os
import re
import shutil
import time
import uuid
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from mulligan.errors import MulliganError
from mulligan.host import disks

FORMAT = 1
NO_CHECKPOINT = 0
_RECORDS, _INCOMPLETE = "records.jsonl", "records.incomplete"
_INTERVAL = re.compile(r"([0-9]{6,})-([0-9]{6,})")

Kind = Literal["absent", "folder", "file", "saved", "symlink", "fifo"]
"""A "saved" file was open at the checkpoint, which has a copy of it."""


class Header(NamedTuple):
    format: int
    began: int
    """When the job first started."""
    pending: Sequence[Sequence[str]]
    """The changes that processes were about to make."""
    doubts: Sequence[Sequence[Any]] = ()
    """Each a `DoubtfulChange`, from an earlier rewind."""


class DoubtfulChange(NamedTuple):
    """A change that may be the job's, and was not undone. A slash at the end means a folder's names."""

    path: str
    changed: int
    since: int
    """The time of the checkpoint."""
    cause: str
    """The program or library that the shim could not follow."""


class Name(NamedTuple):
    """What was at a path."""

    path: str
    kind: Kind
    mode: int = 0
    owner: int = 0
    group: int = 0
    modified: int = 0
    size: int = 0
    identity: str = ""
    """Identifies a file, whatever its name."""
    detail: str = ""
    """A file's fingerprint, or a symlink's text."""
    changed: int = 0
    attributes: Mapping[str, str] | None = None
    """The user's extended attributes, in hexadecimal."""


class Moved(NamedTuple):
    """The file is kept under this second name, which may be relative to the interval's folder."""

    identity: str
    kept: str


class Copy(NamedTuple):
    """The file's bytes, in the form of a dump's copies."""

    identity: str
    kept: str
    size: int
    modified: int
    extents: Sequence[Sequence[int]]
    fingerprint: str
    """Of the copy."""


class Uncopied(NamedTuple):
    """The file may be changed in place from here on, and there is no copy."""

    identity: str
    reason: str


class Lost(NamedTuple):
    """The file is about to be deleted or emptied, and was not kept."""

    identity: str
    reason: str


class Rewound(NamedTuple):
    """A rewind went back to that interval, so the checkpoints since then are no longer valid."""

    interval: int


class Seen(NamedTuple):
    """The job has read a recently changed file. With a slash at the end, it has listed a folder."""

    path: str
    changed: int


class Given(NamedTuple):
    """An argument or the working folder of a program that the shim cannot follow."""

    path: str
    is_argument: bool
    when: int
    inner: Sequence[str]
    """What was in it."""


class Running(NamedTuple):
    """The programs that the shim cannot follow, from now on."""

    programs: Sequence[str]


class Loaded(NamedTuple):
    """Further libraries and working folders of the job's processes."""

    libraries: Sequence[str]
    folders: Sequence[str]


class Ended(NamedTuple):
    """The job's processes on this node have ended."""


Record = Header | Name | Moved | Copy | Uncopied | Lost | Rewound | Seen | Given | Running | Loaded | Ended
_TYPES = {kind.__name__: kind for kind in get_args(Record)}


class Interval:
    def __init__(self, folder: Path) -> None:
        match = _INTERVAL.fullmatch(folder.name)
        assert match
        self.folder, self.number, self.checkpoint = folder, int(match[1]), int(match[2])
        self.records = folder / _RECORDS

    def append(self, record: Record) -> None:
        line = json.dumps({"time": time.time_ns(), "type": type(record).__name__, **record._asdict()})
        data = f"{line}\n".encode()
        while data:
            data = data[os.write(self._descriptor, data) :]

    @functools.cached_property
    def _descriptor(self) -> int:
        """It stays open, because on NFS a close waits for the server."""
        descriptor = os.open(self.records, os.O_WRONLY | os.O_APPEND)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def give_up(self) -> None:
        """Marks the interval as incomplete, by a rename, which needs no disk space."""
        with contextlib.suppress(FileNotFoundError):
            self.records.rename(self.folder / _INCOMPLETE)

    def place_beside(self, path: str) -> Path:
        """A new name that the file can be given without copying it."""
        return disks.folder_beside(Path(path), self.folder, "undo") / uuid.uuid4().hex

    def place(self) -> Path:
        return self.folder / uuid.uuid4().hex

    def relative(self, kept: Path) -> str:
        return kept.name if kept.parent == self.folder else str(kept)

    def read(self, name: str = _RECORDS) -> Iterator[tuple[int, Record]]:
        """With their times. A last line that is cut short is of a change that was not made."""
        path = self.folder / name
        if name != _INCOMPLETE and (self.folder / _INCOMPLETE).exists():
            raise MulliganError(f"{path} could not be written to the end")
        for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else ():
            try:
                fields = json.loads(line)
                if fields.get("format", FORMAT) > FORMAT:
                    raise MulliganError(f"{path} is of a newer Mulligan")
                when, record = fields.pop("time"), _TYPES[fields.pop("type")](**fields)
            except (ValueError, KeyError, TypeError, AttributeError):
                raise MulliganError(f"{path} is damaged") from None
            if isinstance(record, Moved | Copy):
                record = record._replace(kept=str(self.folder / record.kept))
            yield when, record

    def remove(self) -> None:
        with contextlib.suppress(MulliganError, OSError):
            for _, record in self.read(_RECORDS if self.records.exists() else _INCOMPLETE):
                if isinstance(record, Moved):
                    Path(record.kept).unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)


class Log:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def intervals(self) -> list[Interval]:
        """Oldest first."""
        if not self.folder.exists():
            return []
        if not disks.is_own(self.folder) or self.folder.stat().st_mode & 0o022:
            raise MulliganError(f"another user owns {self.folder} or can write to it")
        found = (Interval(path) for path in self.folder.iterdir() if _INTERVAL.fullmatch(path.name))
        return sorted(found, key=lambda interval: interval.number)

    def since(self, checkpoint: int) -> list[Interval]:
        """The intervals from that checkpoint on. A failed attempt may have used its number before."""
        intervals = self.intervals()
        starts = [index for index, each in enumerate(intervals) if each.checkpoint == checkpoint]
        return intervals[starts[-1] :] if starts else []

    def begin(self, checkpoint: int, header: Header) -> Interval:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        number = max((each.number for each in self.intervals()), default=0) + 1
        interval = Interval(self.folder / f"{number:06}-{checkpoint:06}")
        interval.folder.mkdir(mode=0o700)
        interval.records.touch(0o600)
        interval.append(header)
        return interval
