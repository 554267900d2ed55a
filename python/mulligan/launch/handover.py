"""Only the build that a checkpoint's processes hold can serve them, so this process becomes that build.

It gets the same arguments, and keeps the pid, the descriptors and the blocked signals. build_main.py is the
other side.
"""

import contextlib
import os
import shlex
import subprocess
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

from mulligan import job_folder
from mulligan.checkpoints import builds
from mulligan.checkpoints.manifest import BUILD, Build
from mulligan.checkpoints.store import (
    Checkpoint,
    Store,
    open_verified,
    part_stores,
    read_manifest,
)
from mulligan.errors import Damaged, MulliganError, say
from mulligan.host import disks
from mulligan.job import build_store, journal
from mulligan.launch import format_1


def to_live_job(job_dir: Path, node_rank: int) -> None:
    """For a node that joins a running job, and that may have been upgraded since the job started."""
    try:
        folder = job_folder.find_saved(job_dir)
    except MulliganError:
        return
    if folder.is_live() and folder.journal.exists() and (entries := journal.read(folder.journal)):
        to_newest(part_stores(folder.find_checkpoints(), node_rank), [entries[0]["job"]])


def to_newest(stores: Iterable[Store], jobs: Collection[str]) -> None:
    """From the first store that has a checkpoint. That build verifies the other files, which takes long."""
    for path in (path for store in stores for path in store.with_processes(jobs)):
        with contextlib.suppress(Damaged):
            return to(open_verified(path, BUILD if read_manifest(path).build else format_1.TREE))


def to(checkpoint: Checkpoint) -> None:
    """Returns only if this process is that build."""
    build = checkpoint.manifest.build
    if build and build.folder == build_store.root():
        return
    try:
        if build is None:
            command, environment = format_1.command_for(checkpoint), {}
        else:
            builds.unpack(checkpoint)
            command = [sys.executable, str(build.folder)]
            environment = _find_dependencies(build, checkpoint.path.parents[bool(checkpoint.manifest.part)])
    except (OSError, MulliganError) as error:
        raise MulliganError(f"cannot resume {checkpoint.path}: {error}") from None
    if not build or build.folder.name != build_store.digest(build_store.own_files()):
        version = checkpoint.manifest.versions["mulligan"]
        say(f"the job goes on with the build of Mulligan that started it ({version}, in {command[-1]})")
    os.execve(command[0], [*command, *sys.argv[1:]], {**os.environ, **environment})


def _find_dependencies(build: Build, store: Path) -> dict[str, str]:
    """Those that are installed now, unless the build fails with them. Returns what tells it otherwise."""
    installed = build_store.installed()
    changed = [f"{name}=={old}" for name, old in build.dependencies.items() if installed.get(name) != old]
    if not changed:
        return {}
    folder, environment = store / f"dependencies-{build.folder.name}", {}
    if folder.exists():
        disks.check_trusted(folder.lstat(), str(folder))
        environment["MULLIGAN_DEPENDENCIES"] = str(folder)
    trial = subprocess.run(
        [sys.executable, build.folder, "--try-dependencies"],
        env={**os.environ, **environment},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if trial.returncode:
        folder.mkdir(mode=0o700, exist_ok=True)
        cause = trial.stderr.strip().rpartition("\n")[2]
        pip = [sys.executable, "-m", "pip", "install", "--upgrade", "--target", str(folder), *changed]
        raise MulliganError(
            f"its build of Mulligan fails with the packages that are installed now ({cause});"
            f" give it its own with `{shlex.join(pip)}`, and resume again"
        )
    return environment
