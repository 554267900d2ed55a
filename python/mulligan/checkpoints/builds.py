"""The processes in a checkpoint have the shim and PyTorch inside them, and can go on only with the same."""

import os
import re
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from mulligan.checkpoints.stored import Checkpoint, sha256_of
from mulligan.errors import MulliganError

SHIM = Path(__file__).parents[1] / "lib" / "libmulligan_shim.so"
_TORCH_LIBRARY = re.compile(rb" (/.*/torch)/lib/libtorch_cpu\.so")


def _torch_version(file: Path) -> str:
    found = re.search(r"""__version__ *= *['"]([^'"]+)""", file.read_text(errors="replace"))
    return found[1] if found else "unknown"


def identify(pids: Iterable[int]) -> tuple[dict[str, str], dict[str, str]]:
    """The versions and the builds for a manifest."""
    versions, builds = {"mulligan": metadata.version("mulligan")}, {"shim": sha256_of(SHIM)}
    for pid in pids:
        found = _TORCH_LIBRARY.search(Path(f"/proc/{pid}/maps").read_bytes())
        if found and (file := Path(os.fsdecode(found[1])) / "version.py").exists():
            versions["torch"], builds[str(file)] = _torch_version(file), sha256_of(file)
    return versions, builds


def check(checkpoint: Checkpoint) -> None:
    versions, builds = checkpoint.manifest.versions, dict(checkpoint.manifest.builds)
    advice = "put that build back, or take the weights out with `mulligan export`"
    if builds.pop("shim") != sha256_of(SHIM):
        raise MulliganError(
            f"cannot resume {checkpoint.path}: its processes hold another build of Mulligan"
            f" ({versions['mulligan']}; this is {metadata.version('mulligan')}); {advice}"
        )
    for name, wanted in builds.items():
        file = Path(name)
        if not file.is_file() or sha256_of(file) != wanted:
            now = f"now has another build ({_torch_version(file)})" if file.is_file() else "is gone"
            raise MulliganError(
                f"cannot resume {checkpoint.path}: its processes hold torch {versions['torch']},"
                f" and {file.parent} {now}; {advice}"
            )
