"""The environments of the job and of its proxies."""

import json
import os
import re
from collections.abc import Mapping, Sequence

from mulligan.errors import MulliganError
from mulligan.job import build_store, debug_switches, device_numbers, quantized, trial_notes
from mulligan.job.build_store import SHIM
from mulligan.job.machine import Machine
from mulligan.job.settings import Settings
from mulligan.job_folder import JobFolder

_HOST_SETTINGS = (
    *("NCCL_HOSTID", "NCCL_SOCKET_IFNAME", "NCCL_OOB_NET_IFNAME", "NCCL_IB_HCA", "NCCL_IB_GID_INDEX"),
    *("NCCL_TOPO_FILE", "NCCL_GRAPH_FILE", "UCX_NET_DEVICES"),
)


def for_job(base: Mapping[str, str], settings: Settings, machine: Machine) -> dict[str, str]:
    def prepend(ours: str, variable: str) -> str:
        return f"{ours}:{base[variable]}" if base.get(variable) else ours

    build = build_store.root()
    if not (build / SHIM).exists():
        raise MulliganError(f"{SHIM.name} is missing; install Mulligan again, or run `make setup`")
    python_path = ":".join([str(build / "mulligan/hooks/site"), *machine.trainer_path])
    notes = JobFolder(settings.job_dir.absolute()).trial
    return {
        **base,
        **({trial_notes.VARIABLE: f"{settings.trial.steps}:{notes}"} if settings.trial else {}),
        **({quantized.VARIABLE: "1"} if settings.quantize_checkpoints else {}),
        **machine.trainer_environment,
        "LD_PRELOAD": prepend(str(build / SHIM), "LD_PRELOAD"),
        "PYTHONPATH": prepend(python_path, "PYTHONPATH"),
        # proxy/shim/environment.c hands these on to a program that would lack them.
        "MULLIGAN_PYTHONPATH": python_path,
        "MULLIGAN_JOB_DIR": str(settings.job_dir.absolute()),
        "MULLIGAN_GPUS": ",".join(machine.gpus),
        "MULLIGAN_COPY_BUDGET": str(settings.copy_budget),
    }


def for_proxy(
    trainer: Mapping[str, str], devices: Mapping[str, str], machine: Machine, epoch: int, is_sharing: bool
) -> dict[str, str]:
    """The trainer's environment at its first use of CUDA, without the shim. `devices` name its GPUs."""
    preloads = [path for path in re.split(r"[\s:]+", trainer.get("LD_PRELOAD", "")) if SHIM.name not in path]
    # NCCL lets two ranks share a GPU only as two hosts.
    identity = dict.fromkeys(("NCCL_HOSTID", "MULLIGAN_HOSTID"), os.urandom(16).hex()) if is_sharing else {}
    return {
        **debug_switches.for_proxy(trainer, epoch),
        **identity,
        **machine.device_environment,
        "LD_PRELOAD": ":".join(preloads),
        "MULLIGAN_SHIM": "off",  # this job may be a program of another
        **devices,
    }


def for_guest(
    trainer: Mapping[str, str], gpus: Sequence[int], machine: Machine, epoch: int, is_sharing: bool
) -> dict[str, str]:
    """For another node's trainer. What names a machine or its network cards is as this agent was given it."""
    ours = {name: os.environ[name] for name in _HOST_SETTINGS if name in os.environ}
    theirs = {name: value for name, value in trainer.items() if name != "NCCL_HOSTID"}
    devices = device_numbers.variables([machine.gpus[gpu] for gpu in gpus])
    return for_proxy(
        theirs | ours | {"MULLIGAN_HOST_SETTINGS": json.dumps(ours)}, devices, machine, epoch, is_sharing
    )
