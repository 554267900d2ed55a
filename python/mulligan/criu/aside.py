"""Moves or copies whatever a restore would overwrite into another folder, so that nothing is lost."""

import contextlib
import errno
import itertools
import os
import shutil
import stat
from pathlib import Path

from mulligan.criu import copies
from mulligan.host import disks


class Aside:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.changed: dict[Path, Path | None] = {}
        """Each path that was restored, and where its later contents are now kept."""

    def note(self, path: Path) -> None:
        self.changed.setdefault(path, None)

    def move(self, path: Path) -> None:
        status = path.lstat()
        is_small = status.st_size <= copies.LARGEST_COPY or disks.is_in_memory(path.parent)
        may_leave = is_small and stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK)
        shutil.move(path, self._new_name(path, "", may_leave))

    def copy(self, path: Path, start: int) -> None:
        """Keeps the file's bytes from offset `start` on."""
        size = path.stat().st_size
        may_leave = size - start <= copies.LARGEST_COPY or disks.is_in_memory(path.parent)
        kept = self._new_name(path, f".from-{start}" if start else "", may_leave)
        kept.touch(0o600, exist_ok=False)
        with open(path, "rb") as source, open(kept, "wb") as target:
            for first, end in list(copies.extents(source, start, size)):
                source.seek(first)
                target.seek(first - start)
                target.writelines(copies.blocks(source, end - first))
            target.truncate(size - start)
            os.fsync(target.fileno())

    def _new_name(self, path: Path, suffix: str, may_leave: bool) -> Path:
        """Folders and large files stay on their own file system."""
        folder = self._folder
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.parent.stat().st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, f"{folder.parent} is another user's", str(path))
        folder.mkdir(mode=0o700, exist_ok=True)
        if not may_leave:
            with contextlib.suppress(OSError):
                folder = disks.folder_beside(path, folder, "rewound")
        name = os.fsdecode(os.fsencode(path.name)[:200]) + suffix
        names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
        kept = next(folder / each for each in names if not os.path.lexists(folder / each))
        self.changed[path] = kept
        return kept
