"""Restores every path that the job has changed since a checkpoint.

It changes nothing until it knows that all can be restored. An interrupted rollback can be repeated.
"""

import contextlib
import os
import stat
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from mulligan.criu import copies, files
from mulligan.criu.aside import Aside
from mulligan.criu.manifest import SavedFile
from mulligan.errors import MulliganError
from mulligan.undo.recorder import ancestors, attributes_of, identity_of, look
from mulligan.undo.records import Copy, Interval, Lost, Moved, Name, Record, Uncopied


@dataclass
class _Wanted:
    name: Name
    copy: Copy | None = None
    no_copy: Uncopied | Lost | None = None
    """Why there is no copy. The file itself can then be used only if its mtime is unchanged."""
    source: str | None = None
    """Where the file itself is, if there is no copy."""


class Rollback:
    def __init__(self, records: Iterable[Record]) -> None:
        """Raises, and names the file, if one cannot be put back."""
        self._wanted: dict[str, _Wanted] = {}
        self._places: dict[str, list[str]] = defaultdict(list)
        """Where each file is that is not, or may not be, at its own path."""
        self._complete: set[str] = set()
        """Paths that at some time were not folders. Everything that was below them has a record."""
        self._read(records)
        self._symlinks = {
            path for path, each in self._wanted.items() if each.name.kind == "folder" and os.path.islink(path)
        }
        self._add_unrecorded()
        self._has_searched = False
        for wanted in self._files():
            if not wanted.copy:
                wanted.source = self._find(wanted)
            elif not _is_whole(wanted.copy):
                raise MulliganError(f"{wanted.copy.kept}, the copy of {wanted.name.path}, is gone or damaged")

    def covers(self, path: str) -> bool:
        return path in self._wanted

    def _files(self) -> list[_Wanted]:
        return [each for each in self._wanted.values() if each.name.kind == "file"]

    def _read(self, records: Iterable[Record]) -> None:
        uncopied: dict[str, list[_Wanted]] = defaultdict(list)
        for record in records:
            match record:
                case Name(path, kind) if path in self._wanted or self._complete.isdisjoint(ancestors(path)):
                    if kind != "folder":
                        self._complete.add(path)
                    if path not in self._wanted:
                        self._wanted[path] = _Wanted(record)
                        if kind == "file":
                            uncopied[record.identity].append(self._wanted[path])
                case Moved():
                    self._places[record.identity].append(record.kept)
                case Uncopied():
                    for wanted in uncopied[record.identity]:
                        wanted.no_copy = record
                case Lost():
                    for wanted in uncopied.pop(record.identity, ()):
                        wanted.no_copy = record
                case Copy():
                    for wanted in uncopied.pop(record.identity, ()):
                        is_same = not wanted.no_copy or record.modified == wanted.name.modified
                        if is_same and record.size >= wanted.name.size:
                            wanted.copy = record

    def _add_unrecorded(self) -> None:
        """There are no records of what is in a new folder, and that may have the name of an old one."""
        for path, wanted in list(self._wanted.items()):
            is_new = wanted.name.kind == "folder" and not self._complete.isdisjoint((path, *ancestors(path)))
            if is_new and (status := self._look(path)) and stat.S_ISDIR(status.st_mode):
                for inner in (f"{path}/{name}" for name in os.listdir(path)):
                    self._wanted.setdefault(inner, _Wanted(Name(inner, "absent")))

    def _look(self, path: str) -> os.stat_result | None:
        is_elsewhere = self._symlinks and not self._symlinks.isdisjoint(ancestors(path))
        return None if is_elsewhere else look(path)

    def _is_file(self, path: str, identity: str | None = None) -> bool:
        status = self._look(path)
        return bool(status and stat.S_ISREG(status.st_mode) and identity in (None, identity_of(path, status)))

    def _find(self, wanted: _Wanted) -> str:
        name = wanted.name
        if self._is_file(name.path, name.identity) and _fits(wanted, name.path):
            return name.path
        if not self._has_searched:
            self._search()
        # Try its own path last: the user may have put it back, or this may be another node's copy.
        for path in (*self._places[name.identity], name.path):
            if self._is_file(path) and _fits(wanted, path):
                return path
        if isinstance(no_copy := wanted.no_copy, Lost):
            raise MulliganError(f"the job has since deleted or replaced {name.path}, and {no_copy.reason}")
        if no_copy:
            raise MulliganError(f"{name.path} has changed, and there is no copy: {no_copy.reason}")
        raise MulliganError(f"{name.path} is gone or has changed, and there is no copy")

    def _search(self) -> None:
        """A renamed file is at a path that the job has changed, or in a folder that the job has made."""
        self._has_searched = True
        for path, wanted in self._wanted.items():
            paths = [path]
            if wanted.name.kind != "folder" and (status := self._look(path)) and stat.S_ISDIR(status.st_mode):
                paths = [f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names]
            for each in paths:
                if (status := self._look(each)) and stat.S_ISREG(status.st_mode):
                    self._places[identity_of(each, status)].append(each)

    def carry_out(self, interval: Interval, aside: Aside) -> None:
        """Each file that is moved on the way is recorded in `interval`."""
        self._allow_access()
        kept = self._take_out(interval)
        for path, wanted in sorted(self._wanted.items()):  # folders before what is in them
            if self._is_right(wanted):
                continue
            if os.path.lexists(path):
                aside.move(Path(path))
            if wanted.name.kind not in ("absent", "saved"):
                aside.note(Path(path))
                os.makedirs(os.path.dirname(path), exist_ok=True)
                self._make(wanted, kept)
        for wanted in self._files():
            _restore_bytes(wanted, aside)
        for _, wanted in sorted(self._wanted.items(), reverse=True):
            if wanted.name.kind != "absent" and (status := look(wanted.name.path)):
                _restore_status(wanted.name, status)

    def _allow_access(self) -> None:
        """The job may have made something read-only since."""
        for path, wanted in sorted(self._wanted.items()):
            with contextlib.suppress(PermissionError):
                status = self._look(path)
                lost = wanted.name.mode & ~status.st_mode & 0o700 if status else 0
                if status and lost and not stat.S_ISLNK(status.st_mode):
                    os.chmod(path, stat.S_IMODE(status.st_mode) | lost)

    def _take_out(self, interval: Interval) -> dict[str, str]:
        """First moves away each file that is at another file's path. Returns the new paths by the old."""
        sources = {each.source: each.name.identity for each in self._files() if each.source}
        kept = {}
        for source, identity in sources.items():
            is_in_place = source in self._wanted and self._wanted[source].source == source
            if not is_in_place and any(path in self._wanted for path in (source, *ancestors(source))):
                place = interval.place_beside(source)
                interval.append(Moved(identity, interval.relative(place)))
                os.rename(source, place)
                kept[source] = str(place)
        return kept

    def _is_right(self, wanted: _Wanted) -> bool:
        """Whether the path is as it was, or can be restored in place."""
        name, status = wanted.name, look(wanted.name.path)
        if status is None:
            return name.kind in ("absent", "saved")
        match name.kind:
            case "folder":
                return stat.S_ISDIR(status.st_mode)
            case "fifo":
                return stat.S_ISFIFO(status.st_mode)
            case "symlink":
                return stat.S_ISLNK(status.st_mode) and os.readlink(name.path) == name.detail
            case "file" if wanted.source:
                return os.path.samestat(status, os.lstat(wanted.source)) if look(wanted.source) else False
            case "file" | "saved":
                is_other = status.st_nlink > 1 and identity_of(name.path, status) != name.identity
                return stat.S_ISREG(status.st_mode) and not is_other
        return False

    def _make(self, wanted: _Wanted, kept: dict[str, str]) -> None:
        name = wanted.name
        if name.kind == "folder":
            os.mkdir(name.path, 0o700)
        elif name.kind == "fifo":
            os.mkfifo(name.path)
        elif name.kind == "symlink":
            os.symlink(name.detail, name.path)
        elif wanted.source:
            source = kept.get(wanted.source, wanted.source)
            if source in self._wanted:  # it had several names
                os.link(source, name.path)
            else:
                os.rename(source, name.path)
                kept[wanted.source] = name.path


def _is_whole(copy: Copy) -> bool:
    return os.path.isfile(copy.kept) and copies.fingerprint(copy.kept) == copy.fingerprint


def _fits(wanted: _Wanted, path: str) -> bool:
    """Whether the file still begins with the bytes that it had."""
    name, status = wanted.name, os.lstat(path)
    if wanted.no_copy and status.st_mtime_ns != name.modified:
        return False
    if status.st_size < name.size:
        return False
    return not name.detail or copies.fingerprint(path, name.size) == name.detail


def _restore_bytes(wanted: _Wanted, aside: Aside) -> None:
    name = wanted.name
    kept, extents = (wanted.copy.kept, wanted.copy.extents) if wanted.copy else (None, ())
    extents = [(start, min(end, name.size)) for start, end in extents if start < name.size]
    file = SavedFile(name.path, name.size, name.mode, name.owner, name.group, kept, extents)
    if files.put_back(file, Path(), aside) and name.detail and copies.fingerprint(name.path) != name.detail:
        raise MulliganError(f"{name.path} was changed from outside the job before a copy was made of it")


def _restore_status(name: Name, status: os.stat_result) -> None:
    """Scripts choose their newest checkpoint by its time."""
    allowed = contextlib.suppress(PermissionError)  # Some file systems have no owners, or none for root.
    with allowed:
        if status.st_mtime_ns != name.modified:
            os.utime(name.path, ns=(name.modified, name.modified), follow_symlinks=False)
    with allowed:
        if (status.st_uid, status.st_gid) != (name.owner, name.group):
            os.chown(name.path, name.owner, name.group, follow_symlinks=False)
    with allowed:
        if name.attributes is not None and (present := attributes_of(name.path)) is not None:
            for each in present.keys() - name.attributes.keys():
                os.removexattr(name.path, each)
            for each, value in name.attributes.items() - present.items():
                os.setxattr(name.path, each, bytes.fromhex(value))
    with allowed:
        if name.kind != "symlink" and stat.S_IMODE(os.lstat(name.path).st_mode) != name.mode:
            os.chmod(name.path, name.mode)
