"""A checkpoint's processes have Mulligan and PyTorch loaded, and can continue only with the same builds.

So a checkpoint includes its build of Mulligan, and records a checksum of PyTorch's.
"""

import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path, PurePosixPath

from mulligan.checkpoints.manifest import BUILD, Build
from mulligan.checkpoints.store import Checkpoint
from mulligan.errors import MulliganError
from mulligan.host import disks
from mulligan.job import build_store

_TORCH_LIBRARY = re.compile(rb" (/.*/torch)/lib/libtorch_cpu\.so")
_THE_JOBS_OWN = ("torch", "numpy")


def _torch_version(file: Path) -> str:
    found = re.search(r"""__version__ *= *['"]([^'"]+)""", file.read_text(errors="replace"))
    return found[1] if found else "unknown"


def identify(pids: Iterable[int]) -> tuple[dict[str, str], dict[str, str]]:
    """The versions and the builds for a manifest."""
    versions, builds = {"mulligan": metadata.version("mulligan")}, {}
    for pid in pids:
        found = _TORCH_LIBRARY.search(Path(f"/proc/{pid}/maps").read_bytes())
        if found and (file := Path(os.fsdecode(found[1])) / "version.py").exists():
            versions["torch"], builds[str(file)] = _torch_version(file), disks.sha256_of(file)
    return versions, builds


def pack(folder: Path) -> Build:
    """Adds this process's build to a checkpoint."""
    pinned = build_store.pin()
    with disks.create(folder / BUILD) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in pinned.files.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    versions = {name: pinned.installed[name] for name in _dependencies() if name in pinned.installed}
    return Build(pinned.folder, versions)


def _dependencies() -> Iterator[str]:
    for requirement in metadata.requires("mulligan") or ():
        name = re.split(r"[^\w.-]", requirement)[0]
        if "extra ==" not in requirement and name not in _THE_JOBS_OWN:
            yield re.sub(r"[-.]", "_", name).lower()


def unpack(checkpoint: Checkpoint) -> None:
    """Puts its build where its processes look for it."""
    build, path = checkpoint.manifest.build, checkpoint.path / BUILD
    assert build
    disks.check_trusted(checkpoint.path.stat())
    with open(path, "rb") as file:
        disks.check_trusted(os.fstat(file.fileno()))  # The folder may have been exchanged since.
        with zipfile.ZipFile(file) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
    strays = [path for path in map(PurePosixPath, files) if path.is_absolute() or ".." in path.parts]
    if strays or build_store.digest(files) != build.folder.name:
        raise MulliganError(f"{path} is not the build that the manifest names")
    build_store.put(files, build.folder)


def check(checkpoint: Checkpoint) -> None:
    """Raises unless this process runs the builds that the checkpoint's processes have loaded."""
    manifest, own = checkpoint.manifest, build_store.pin().folder
    if not manifest.build or manifest.build.folder.name != own.name:
        raise MulliganError(
            f"cannot resume {checkpoint.path}: its processes hold another build of Mulligan"
            f" ({manifest.versions['mulligan']}) than this node runs ({metadata.version('mulligan')});"
            " install that build here, or start this node again once the job has a checkpoint"
        )
    check_torch(checkpoint)


def check_torch(checkpoint: Checkpoint) -> None:
    versions = checkpoint.manifest.versions
    for name, wanted in checkpoint.manifest.builds.items():
        file = Path(name)
        if not file.is_file() or disks.sha256_of(file) != wanted:
            now = f"now has another build ({_torch_version(file)})" if file.is_file() else "is gone"
            raise MulliganError(
                f"cannot resume {checkpoint.path}: its processes hold torch {versions['torch']},"
                f" and {file.parent} {now}; put that build back, or take the weights out with"
                " `mulligan export`"
            )


def follow(checkpoint: Checkpoint) -> None:
    """Switches to the build's path in the checkpoint. Another node may have kept the same build elsewhere."""
    assert checkpoint.manifest.build
    pinned, folder = build_store.pin(), checkpoint.manifest.build.folder
    if folder != pinned.folder:
        build_store.put(pinned.files, folder)
        build_store.move_to(folder)
