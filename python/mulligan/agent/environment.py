"""The environments of the job and of its proxies."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from mulligan.agent.proxy_process import import_paths
from mulligan.checkpoints.builds import SHIM
from mulligan.errors import MulliganError
from mulligan.machine import Machine
from mulligan.settings import Settings

_PACKAGE = Path(__file__).parents[1]


def _shim_path(settings: Settings) -> str:
    if not SHIM.exists():
        raise MulliganError(f"{SHIM} is missing; install Mulligan again, or run `make setup`")
    if not re.search(r"[\s:]", str(SHIM)):
        return str(SHIM)
    # LD_PRELOAD has no way to quote a space or a colon.
    link = settings.job_dir / "lib"
    link.unlink(missing_ok=True)
    link.symlink_to(SHIM.parent)
    if re.search(r"[\s:]", str(link)):
        raise MulliganError("LD_PRELOAD cannot name a path with a space or a colon; choose another --job-dir")
    return str(link / SHIM.name)


def for_job(base: Mapping[str, str], settings: Settings, machine: Machine) -> dict[str, str]:
    def prepend(ours: str, variable: str) -> str:
        return f"{ours}:{base[variable]}" if base.get(variable) else ours

    python_path = ":".join([str(_PACKAGE / "hooks" / "site"), *machine.trainer_path])
    return {
        **base,
        **machine.trainer_environment,
        "LD_PRELOAD": prepend(_shim_path(settings), "LD_PRELOAD"),
        "PYTHONPATH": prepend(python_path, "PYTHONPATH"),
        "MULLIGAN_PYTHONPATH": python_path,
        "MULLIGAN_IMPORT_PATH": ":".join(import_paths()),
        "MULLIGAN_JOB_DIR": str(settings.job_dir.absolute()),
        "MULLIGAN_GPUS": ",".join(machine.gpus),
        "MULLIGAN_COPY_BUDGET": str(settings.copy_budget),
    }


def for_proxy(trainer: Mapping[str, str], gpus: Sequence[int], machine: Machine) -> dict[str, str]:
    """The trainer's as it was at its first use of CUDA, without the shim."""
    preloads = [path for path in re.split(r"[\s:]+", trainer.get("LD_PRELOAD", "")) if SHIM.name not in path]
    return {
        **trainer,
        **machine.device_environment,
        "LD_PRELOAD": ":".join(preloads),
        "CUDA_VISIBLE_DEVICES": ",".join(machine.gpus[gpu] for gpu in gpus),
    }


def libraries_of(pid: int, machine: Machine) -> dict[str, str]:
    """The very files that the trainer's PyTorch was built against, and has loaded without using."""
    libraries = dict(machine.libraries)
    try:
        lines = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
    except OSError:
        return libraries
    paths = {os.fsdecode(fields[5]) for line in lines if len(fields := line.split(None, 5)) == 6}
    for path in sorted(paths):
        name = os.path.basename(path)
        if (runtime := re.match(r"libcudart[-\w]*\.so\.(\d+)", name)) and runtime[1] != "13":
            raise MulliganError(f"this job uses CUDA {runtime[1]} ({path}), and Mulligan supports CUDA 13")
        for soname, chosen in machine.libraries.items():
            if chosen == soname and name.startswith(soname):
                libraries[soname] = path
    # PyTorch loads cuSOLVER only at its first use, from the folder that has cuBLAS.
    solver = Path(libraries["libcublas.so.13"]).with_name("libcusolver.so.12")
    if libraries[solver.name] == solver.name and solver.is_absolute() and solver.exists():
        libraries[solver.name] = str(solver)
    return libraries
