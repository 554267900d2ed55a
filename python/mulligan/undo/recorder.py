"""Keeps what a change to a file is about to destroy, once for each file in an interval.

A file that is deleted or replaced is kept by a further name, so its size does not matter. Only one that is
changed in place is copied. What the job has made within the interval needs nothing kept.
"""

import contextlib
import enum
import itertools
import os
import re
import shutil
import stat
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mulligan.criu import copies, tree
from mulligan.criu.manifest import SavedFile
from mulligan.host import disks, processes
from mulligan.undo.records import Copy, Given, Interval, Kind, Lost, Moved, Name, Record, Seen, Uncopied

_NOT_FILES = ("/proc/", "/sys/", "/dev/")
_KINDS: dict[int, Kind] = {
    stat.S_IFDIR: "folder",
    stat.S_IFREG: "file",
    stat.S_IFLNK: "symlink",
    stat.S_IFIFO: "fifo",
}
_DATASET = "it was taken for a dataset, as it is large and the job had not written it before"
_NOT_FOLLOWED = "it is large, and was given to a program that Mulligan cannot follow"
_WORD = re.compile(r"""[^\s=,;&|<>()'"`]+""")
_MOST_LISTED = 2000
_NO_ROOM = "the disk had no room to keep it"


class Change(enum.Enum):
    """As in proxy/shim/changes.h."""

    CREATE = "c"
    APPEND = "a"
    WRITE = "w"
    TRUNCATE = "t"
    REMOVE = "r"
    RENAME = "m"
    LINK = "l"
    STATUS = "s"
    LOOK = "o"
    LIST = "d"
    PROGRAM = "x"
    CLOSE = "z"


@dataclass
class _Old:
    """A file from before the interval."""

    name: Name
    records: list[Record] = field(default_factory=list)

    def has(self, *kinds: type) -> bool:
        return any(isinstance(record, kinds) for record in self.records)


class Recorder:
    def __init__(
        self,
        interval: Interval,
        began: int,
        spared: Collection[tuple[int, int]],
        ours: Iterable[Path],
        on_written: Callable[[Path], None],
    ) -> None:
        """Ignores `spared`, the inodes of the job's output, and `ours`, Mulligan's own folders."""
        self.interval, self._spared, self._on_written = interval, spared, on_written
        self._ours = tuple(f"{folder}/" for folder in ours)
        self._allowance = copies.Allowance(began)
        self._names: dict[str, Kind] = {}
        self._old: dict[tuple[int, int], _Old] = {}
        self._folder_times: dict[str, int] = {}
        self._held_bytes: Counter[int] = Counter()
        """Of deleted files, by device."""
        self._seen: set[Seen] = set()
        self._given: set[tuple[str, bool]] = set()
        self.is_at_start = True
        """True while it records the files that were open or being changed at the checkpoint."""

    def note_open(self, files: Iterable[SavedFile]) -> None:
        """Records the files that are open for writing at the checkpoint, as its dump lists them."""
        for file in files:
            self._note(file.path, is_saved=bool(file.copy))
            if not file.copy and file.modified is not None and (old := self._find(file.path)):
                self._add(old, Uncopied(old.name.identity, _DATASET))

    def prepare(self, request: Sequence[str], is_waiting: bool) -> None:
        """Records what a change destroys. Unless its process `is_waiting`, it may be done already."""
        change, path = Change(request[0]), normal(request[1])
        if change in (Change.LOOK, Change.LIST):
            self._see(path, "/" if change is Change.LIST else "")
            return
        if change in (Change.RENAME, Change.LINK):
            self._before_move(change, path, normal(request[2]))
            return
        if change not in (Change.CREATE, Change.REMOVE, Change.STATUS) and os.path.islink(path):
            path = os.path.realpath(path)  # a dangling symlink
        if change is Change.CREATE and os.path.lexists(path):
            return
        self._note(path)
        if change in (Change.CREATE, Change.STATUS) or not (old := self._find(path)) or old.has(Copy, Lost):
            return
        status, is_small = os.lstat(path), old.name.size <= copies.LARGEST_COPY
        if change is Change.REMOVE:
            self._keep(old, path)
        elif change is Change.TRUNCATE:
            if is_small or not (is_waiting and self._swap(old, path, status)):
                self._copy(old, path, Lost)
        elif change is Change.APPEND:
            if is_small and not old.has(Uncopied):
                self._copy(old, path, Uncopied)
        elif not old.has(Uncopied):
            if self._allowance.covers(path, status):
                self._copy(old, path, Uncopied)
            else:
                self._add(old, Uncopied(old.name.identity, _DATASET))

    def before_unfollowed(self, folder: str, arguments: Iterable[str]) -> None:
        """A program is about to start that may do anything to what its arguments name."""
        self._give(folder, is_argument=False)
        for named in named_by(folder, arguments):
            with contextlib.suppress(PermissionError):
                for path in dict.fromkeys((named, os.path.realpath(named))):
                    self._before_anything(path)

    def _before_anything(self, path: str) -> None:
        if (status := look(path)) and stat.S_ISDIR(status.st_mode):
            self._give(path, is_argument=True)
        elif os.access(os.path.dirname(path), os.W_OK | os.X_OK) or os.access(path, os.W_OK):
            self._note(path)
            if (old := self._find(path)) and not old.has(Copy, Lost, Uncopied):
                if old.name.size <= copies.LARGEST_COPY:
                    self._copy(old, path, Uncopied)
                else:
                    self._add(old, Uncopied(old.name.identity, _NOT_FOLLOWED))

    def _give(self, folder: str, is_argument: bool) -> None:
        if (folder, is_argument) in self._given or self._is_known(f"{folder}/"):
            return
        self._given.add((folder, is_argument))
        inner = (each[1:] for each in _below(folder)) if is_argument else _names_in(folder)
        self._write(Given(folder, is_argument, time.time_ns(), list(itertools.islice(inner, _MOST_LISTED))))

    def _see(self, path: str, end: str) -> None:
        seen = (status := try_look(path)) and Seen(path + end, status.st_ctime_ns)
        if seen and not (self._is_known(seen.path) or seen in self._seen):
            self._seen.add(seen)
            self._write(seen)

    def _is_known(self, path: str) -> bool:
        """Whether it has a record already, or needs none."""
        return is_covered(path, self._names) or is_ignored(path) or path.startswith(self._ours)

    def _before_move(self, change: Change, source: str, target: str) -> None:
        """Records both paths, since a rename may exchange them."""
        for inner in ("", *_below(source), *_below(target)) if change is Change.RENAME else ("",):
            self._note(source + inner)
            self._note(target + inner)
        if change is Change.RENAME and (old := self._find(target)) and not old.has(Copy, Lost):
            self._keep(old, target)

    def _note(self, path: str, is_saved: bool = False) -> None:
        if self._is_known(path):
            return
        if (folder := os.path.dirname(path)) not in self._folder_times and (status := look(folder)):
            self._folder_times[folder] = status.st_mtime_ns
        if (status := look(path)) is None:
            self._write(Name(path, "absent"))
            return
        if (kind := _KINDS.get(stat.S_IFMT(status.st_mode))) is None or tree.inode_of(status) in self._spared:
            return
        mode, modified = stat.S_IMODE(status.st_mode), self._folder_times.get(path, status.st_mtime_ns)
        name = Name(path, kind, mode, status.st_uid, status.st_gid, modified, attributes=attributes_of(path))
        if not self.is_at_start:
            name = name._replace(changed=status.st_ctime_ns)
        if kind == "symlink":
            self._write(name._replace(detail=os.readlink(path)))
        elif kind != "file":
            self._write(name)
        elif is_saved:
            self._write(name._replace(kind="saved", identity=identity_of(path, status)))
        elif status.st_nlink > 1 and (old := self._old.get(tree.inode_of(status))):
            for record in (old.name._replace(path=path), *old.records):  # it may have changed under that name
                self._write(record)
        else:
            size = status.st_size
            name = name._replace(size=size, identity=identity_of(path, status), detail=_sample(path, size))
            self._old[tree.inode_of(status)] = _Old(name)
            self._write(name)

    def _find(self, path: str) -> _Old | None:
        status = look(path)
        return self._old.get(tree.inode_of(status)) if status and stat.S_ISREG(status.st_mode) else None

    def _keep(self, old: _Old, path: str) -> None:
        """Keeps a file that is about to be unlinked, by a hard link."""
        status = os.lstat(path)
        is_near = old.name.identity == identity_of(str(self.interval.records), status)
        if old.has(Moved):
            return
        if old.name.size <= copies.LARGEST_COPY and not is_near:
            self._copy(old, path, Lost)
        elif not self._has_room(path, status):
            self._add(old, Lost(old.name.identity, _NO_ROOM))
        elif not self._link(old, path, status):
            if old.name.size <= copies.ALLOWANCE:
                self._copy(old, path, Lost)
            else:
                self._add(old, Lost(old.name.identity, "no hard link could be made to it"))

    def _has_room(self, path: str, status: os.stat_result) -> bool:
        """A script deletes its old checkpoint to write a new one, and must have room for that."""
        return self._held_bytes[status.st_dev] + status.st_blocks * 512 <= shutil.disk_usage(path).free

    def _link(self, old: _Old, path: str, status: os.stat_result) -> bool:
        try:
            os.link(path, kept := self.interval.place_beside(path))
        except OSError:
            return False
        self._held_bytes[status.st_dev] += status.st_blocks * 512
        self._add(old, Moved(old.name.identity, self.interval.relative(kept)))
        self._on_written(kept)
        return True

    def _swap(self, old: _Old, path: str, status: os.stat_result) -> bool:
        """Keeps the file itself, and leaves an empty one to truncate, if the job cannot notice."""
        is_own = status.st_uid == os.geteuid() and status.st_mode & stat.S_IWUSR
        is_kept = old.has(Moved)
        if not is_own or status.st_nlink > 1 + is_kept or _is_in_use(path, status):
            return False
        if not (is_kept or self._has_room(path, status)):
            return False
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=os.path.dirname(path)) as folder:
            (empty := Path(folder, "empty")).touch()
            os.chown(empty, status.st_uid, status.st_gid)
            shutil.copystat(path, empty)
            if is_kept or self._link(old, path, status):
                empty.replace(path)
                return True
        return False

    def _copy(self, old: _Old, path: str, failure: type[Lost] | type[Uncopied]) -> None:
        identity, kept, status = old.name.identity, self.interval.place(), os.lstat(path)
        if 2 * min(old.name.size, status.st_blocks * 512) > shutil.disk_usage(kept.parent).free:
            self._add(old, failure(identity, _NO_ROOM))
            return
        size = min(old.name.size, status.st_size)
        try:
            extents = copies.save(copies.describe(path, status)._replace(size=size), path, kept).extents
        except OSError as error:
            kept.unlink(missing_ok=True)
            self._add(old, failure(identity, f"it could not be copied ({error.strerror})"))
            return
        self._add(old, Copy(identity, kept.name, size, status.st_mtime_ns, extents, copies.fingerprint(kept)))
        self._on_written(kept)

    def _add(self, old: _Old, record: Record) -> None:
        old.records.append(record)
        self._write(record)

    def _write(self, record: Record) -> None:
        if isinstance(record, Name):
            self._names[record.path] = record.kind
        self.interval.append(record)
        self._on_written(self.interval.records)


def identity_of(path: str, status: os.stat_result) -> str:
    """Uses the mount point, because device numbers differ between nodes."""
    return f"{status.st_ino}@{disks.mount_point(Path(path).parent)}"


def ancestors(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def is_covered(path: str, names: Mapping[str, Kind]) -> bool:
    """Whether the path has a record, or lies below one that was not a folder."""
    return path in names or any(names.get(above, "folder") != "folder" for above in ancestors(path))


def is_ignored(path: str) -> bool:
    is_special = path.startswith(_NOT_FILES) and not path.startswith("/dev/shm/")
    return is_special or "/__pycache__/" in f"{path}/"


def named_by(folder: str, arguments: Iterable[str]) -> Iterator[str]:
    """The paths that these arguments may name: whole, as an option's value, or within a shell command."""
    for word in dict.fromkeys(word for each in arguments for word in (each, *_WORD.findall(each))):
        if word and not word.startswith("-") and "\n" not in word:
            above, name = os.path.split(os.path.join(folder, word).rstrip("/"))
            if os.path.isdir(above) and len(os.fsencode(name)) < 256 and not is_ignored(f"{above}/"):
                yield os.path.normpath(os.path.join(os.path.realpath(above), name))


def attributes_of(path: str) -> dict[str, str] | None:
    with contextlib.suppress(OSError):
        names = (name for name in os.listxattr(path, follow_symlinks=False) if name.startswith("user."))
        return {name: os.getxattr(path, name).hex() for name in names}
    return None


def _names_in(folder: str) -> Iterator[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as found:
        yield from (entry.name for entry in found)


def look(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def try_look(path: str) -> os.stat_result | None:
    """As `look`, but None after any error."""
    with contextlib.suppress(OSError):
        return os.lstat(path)
    return None


def _below(path: str) -> Iterator[str]:
    """Everything in a folder, as suffixes of its path. Parents come first."""
    if not os.path.islink(path):
        for folder, folders, files in os.walk(path):
            yield from (f"{folder[len(path) :]}/{name}" for name in (*folders, *files))


def normal(path: str) -> str:
    """The shim joins a folder and a name with a slash, also if the folder is the root."""
    return os.path.normpath("/" + path.lstrip("/"))


def _sample(path: str, size: int) -> str:
    """A file that cannot be read can still be deleted, and put back."""
    with contextlib.suppress(PermissionError):
        return copies.fingerprint(path, size)
    return ""


def _is_in_use(path: str, status: os.stat_result) -> bool:
    for process in processes.descendants():
        folder = Path(f"/proc/{process.pid}")
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if os.fsencode(f" {path}\n") in (folder / "maps").read_bytes():
                return True
            for link in (folder / "fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if os.path.samestat(link.stat(), status):
                        return True
    return False
