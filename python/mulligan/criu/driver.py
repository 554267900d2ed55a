"""A CRIU that is known to work here."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from mulligan.criu.dump import FrozenTree, dump, freeze
from mulligan.criu.installation import Installation
from mulligan.criu.restore import Restored, restore
from mulligan.protocol.routes import Route


@dataclass(frozen=True)
class Criu:
    installation: Installation
    version: str

    def dump(self, root: int, folder: Path, outside: Mapping[str, int]) -> AbstractContextManager[FrozenTree]:
        """Dump our descendant `root` and all of its own into an empty folder, as flat files of mode 0600.

        Within the block the folder is complete and the tree is frozen. Afterwards it runs on, unless it was
        killed; so it does after a CriuError. `outside` names those of our descriptors that the tree shares
        with the world. Of a pipe, either end will do.
        """
        return dump(self.installation, root, folder, outside)

    def freeze(
        self, root: int, folder: Path, outside: Mapping[str, int]
    ) -> AbstractContextManager[FrozenTree]:
        """Like `dump`, but nothing is read or written until `FrozenTree.save`."""
        return freeze(self.installation, root, folder, outside)

    def restore(
        self,
        folder: Path,
        outside: Mapping[str, int],
        group: int,
        aside: Path,
        routes: Mapping[Route, Route] = {},
    ) -> AbstractContextManager[Restored]:
        """Restore a dump, which stays as it is, into a process group of our session.

        Within the block the processes exist but have not run. They run when it ends, and are killed if it
        raises. Each descriptor that had a name at the dump is now a duplicate of the one with that name in
        `outside`, or /dev/null. What has to be cut from files is first saved in `aside`.

        `routes` leads from old to new for the connections to other trees, which must have been settled.
        Within the block they send and hear nothing. Their other ends must exist when it ends.

        If a pid is taken, the tree gets a PID namespace and a session of its own. The child that stands in
        for it in `group` then passes on the signals that it receives.
        """
        return restore(self.installation, folder, outside, group, aside, routes)
