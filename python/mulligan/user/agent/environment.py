"""The environment of a job in user mode."""

from collections.abc import Mapping
from pathlib import Path

from mulligan.job.machine import Machine
from mulligan.user import SOCKET_VARIABLE

_SITE = Path(__file__).parents[2] / "hooks" / "site"
# PyTorch's NCCL watchdog would abort the communicators and end a healthy rank before it has saved.
_NO_TEARDOWN = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
}


def for_job(base: Mapping[str, str], machine: Machine, address: str) -> dict[str, str]:
    environment = {**base, **machine.trainer_environment, **_NO_TEARDOWN, SOCKET_VARIABLE: address}
    environment["PYTHONPATH"] = ":".join(filter(None, [str(_SITE), environment.get("PYTHONPATH")]))
    return environment
