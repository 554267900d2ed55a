"""Finds a CRIU that works here. `criu check` passes on releases that fail, so each does a trial dump."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from mulligan.criu.dump import FrozenTree, freeze
from mulligan.criu.installation import UNPACK_COMMAND, UNPACKED, Installation
from mulligan.criu.restore import Restored, restore
from mulligan.errors import Unavailable
from mulligan.protocol.routes import Route

_VARIABLE = "MULLIGAN_CRIU"
_CAP_SYS_PTRACE, _CAP_SYS_ADMIN, _CAP_NET_ADMIN = 19, 21, 12
_PROBE_SECONDS = 60


@dataclass(frozen=True)
class Criu:
    installation: Installation
    version: str

    @contextmanager
    def dump(self, root: int, folder: Path, outside: Mapping[str, int]) -> Iterator[FrozenTree]:
        """Dump our descendant `root` and its descendants into an empty folder, as flat files of mode 0600.

        Within the block the folder is complete and the tree is frozen. Afterwards it runs on, unless it was
        killed; so it does after a CriuError. `outside` names those of our descriptors that the tree shares
        with the world. Of a pipe, either end will do.
        """
        with self.freeze(root, folder, outside) as frozen:
            frozen.save()
            yield frozen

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
        Within the block they neither send nor receive. Their other ends must exist when it ends.

        If a pid is taken, the tree gets a PID namespace and a session of its own. The child that stands in
        for it in `group` then passes on the signals that it receives.
        """
        return restore(self.installation, folder, outside, group, aside, routes)


def candidates() -> tuple[list[str], str]:
    """The programs to try, and the advice to give if none works. This runs no trial, so it is fast."""
    if not _privileged():
        raise Unavailable(
            "CRIU needs root with CAP_SYS_ADMIN, CAP_SYS_PTRACE and CAP_NET_ADMIN; "
            "run as root, and in a container with --privileged"
        )
    if named := os.environ.get(_VARIABLE):
        return [named], f"correct or unset {_VARIABLE}"
    fix = f"install CRIU 4.2 or newer with pycriu, or run `{UNPACK_COMMAND}`"
    if paths := [path for path in (shutil.which("criu"), str(UNPACKED)) if path and os.path.exists(path)]:
        return paths, fix
    raise Unavailable(f"CRIU is not installed; {fix}")


def find() -> Criu:
    """The one that MULLIGAN_CRIU names. Without that, the one on PATH if it works, or the unpacked one."""
    paths, fix = candidates()
    reasons = []
    for path in paths:
        try:
            installation = Installation.at(Path(path))
            return Criu(installation, _probe(installation))
        except Unavailable as error:
            reasons.append(f"{path} does not work here: {error}")
    raise Unavailable("; ".join([*reasons, fix]))


def _privileged() -> bool:
    effective = int(re.findall(rb"CapEff:\t(\w+)", Path("/proc/self/status").read_bytes())[0], 16)
    return all(effective >> bit & 1 for bit in (_CAP_SYS_PTRACE, _CAP_SYS_ADMIN, _CAP_NET_ADMIN))


def _probe(installation: Installation) -> str:
    """Runs the trial dump, and returns CRIU's version."""
    command = [sys.executable, "-m", "mulligan.criu.probe", str(installation.pycriu), *installation.command]
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            cwd="/",
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            timeout=_PROBE_SECONDS,
            start_new_session=True,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(f"a trial dump did not finish in {_PROBE_SECONDS} seconds") from None
    except OSError as error:
        raise Unavailable(f"cannot start a trial dump: {error.strerror}") from None
    if result.stderr.strip() and not result.stdout:
        raise Unavailable(result.stderr.strip().splitlines()[-1])
    if not result.stdout:
        raise Unavailable("a trial dump was killed")
    return result.stdout.strip()
