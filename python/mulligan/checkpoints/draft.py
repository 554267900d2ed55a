"""A checkpoint that is being written: the files that it has so far, and those that it shares with others.

It shares a file by a hard link. So its folder is whole by itself, and can be copied, sent or deleted.
"""

import os
from pathlib import Path

from mulligan.checkpoints.manifest import MANIFEST, SUMS
from mulligan.checkpoints.store import Checkpoint, open_verified, verify
from mulligan.errors import Damaged
from mulligan.host import disks
from mulligan.host.memory import MIB
from mulligan.host.progress import Progress

_WORTH_A_LINK = MIB


class Draft:
    def __init__(self, folder: Path, progress: Progress) -> None:
        self.folder, self.progress = folder, progress
        self.sums: dict[str, str] = {}
        """The SHA-256 of each file that need not be read for it."""
        self.linked: set[str] = set()
        self.damaged: dict[Path, str] = {}
        """Earlier checkpoints, and what was found wrong with each."""

    def link(self, other: Checkpoint, name: str) -> bool:
        """False if the file is gone, or the file system has no such links."""
        try:
            os.link(other.path / name, self.folder / name)
        except OSError:
            return False
        self.sums[name] = other.sums[name]
        self.linked.add(name)
        return True

    def unlink(self, name: str) -> None:
        (self.folder / name).unlink()
        del self.sums[name]
        self.linked.remove(name)

    def is_intact(self, other: Checkpoint, name: str) -> bool:
        """Of a file that is linked from that checkpoint."""
        try:
            verify(self.folder / name, other.manifest.files[name], other.sums[name], SUMS)
        except Damaged as error:
            self.note_damage(other.path, str(error).replace(str(self.folder), str(other.path)))
            return False
        return True

    def note_damage(self, checkpoint: Path, reason: str) -> None:
        if checkpoint.exists():  # one that the user has deleted meanwhile is not damaged
            self.damaged[checkpoint] = reason

    def link_unchanged(self, last: Path) -> None:
        """In place of each large file that the last checkpoint has too, before ours has gone to the disk."""
        try:
            other = open_verified(last, MANIFEST)
        except Damaged:
            return
        for name, size in other.manifest.files.items():
            own = self.folder / name
            if (
                size >= _WORTH_A_LINK
                and name not in self.sums
                and own.exists()
                and own.stat().st_size == size
            ):
                self._link_if_equal(other, name)

    def _link_if_equal(self, other: Checkpoint, name: str) -> None:
        self.sums[name] = disks.sha256_of(own := self.folder / name)
        if self.sums[name] != other.sums[name]:
            return
        aside = own.rename(self.folder / "compared")
        if self.link(other, name):
            disks.drop_cache(own)
            if self.is_intact(other, name):
                aside.unlink()
                return
            self.unlink(name)
        aside.rename(own)

    def new_bytes(self, pattern: str) -> int:
        """Of the files that match, and that no other checkpoint had."""
        paths = (path for path in self.folder.glob(pattern) if path.is_file())
        return sum(
            path.stat().st_size for path in paths if str(path.relative_to(self.folder)) not in self.linked
        )
