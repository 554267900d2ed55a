"""A checkpoint that is being written: the files that it has so far, and those that it shares with others.

It shares a file by a hard link. So its folder is whole by itself, and can be copied, sent or deleted.
"""

import contextlib
import os
from collections.abc import Sequence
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
        """The SHA-256 of each file that is synced already."""
        self.linked: set[str] = set()
        self.damaged: dict[Path, str] = {}
        """Earlier checkpoints, and what was found wrong with each."""

    def link(self, other: Checkpoint, names: Sequence[str]) -> bool:
        """All or none. False if a file is gone, or the file system has no such links."""
        names = [name for name in names if name not in self.linked]
        for done, name in enumerate(names):
            try:
                os.link(other.path / name, self.folder / name)
            except OSError:
                self.unlink(names[:done])
                return False
            self.sums[name] = other.sums[name]
            self.linked.add(name)
        return True

    def unlink(self, names: Sequence[str]) -> None:
        for name in names:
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

    def repair_earlier(self) -> None:
        """A checkpoint that parity makes whole again does not count as damaged."""
        for checkpoint in list(self.damaged):
            with contextlib.suppress(Damaged):
                open_verified(checkpoint)
                del self.damaged[checkpoint]

    def link_unchanged(self, kept: Sequence[Path]) -> None:
        """In place of each large file that an earlier checkpoint has too, before ours has gone to the disk.

        `kept` are the job's checkpoints, the newest first. These files have no parity, so two checkpoints in
        a row never share one.
        """
        if len(kept) < 2:
            return
        try:
            other = open_verified(kept[1], MANIFEST)
        except Damaged:
            return
        for name, size in other.manifest.files.items():
            own = self.folder / name
            if (
                size >= _WORTH_A_LINK
                and name not in self.sums
                and own.exists()
                and own.stat().st_size == size
                and not _is_shared(name, *kept[:2])
            ):
                self._link_if_equal(other, name)

    def _link_if_equal(self, other: Checkpoint, name: str) -> None:
        if disks.sha256_of(own := self.folder / name) != other.sums[name]:
            return
        aside = own.rename(self.folder / "compared")
        if self.link(other, [name]):
            disks.drop_cache(own)
            if self.is_intact(other, name):
                aside.unlink()
                return
            self.unlink([name])
        aside.rename(own)

    def new_bytes(self, pattern: str) -> int:
        """Of the files that match, and that no other checkpoint had."""
        paths = (path for path in self.folder.glob(pattern) if path.is_file())
        return sum(
            path.stat().st_size for path in paths if str(path.relative_to(self.folder)) not in self.linked
        )


def _is_shared(name: str, one: Path, other: Path) -> bool:
    try:
        return (one / name).samefile(other / name)
    except OSError:
        return False
