"""Hands the script's NCCL timeouts to the agent.

PyTorch's watchdog ends the process once a collective is old, even if a recovery is what made it so and it has
since finished. So the watchdog gets a timeout that never comes, and the agent enforces the script's.
"""

import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

from mulligan.hooks.shim import lib
from mulligan.hooks.wrapping import wrap

_NEVER = timedelta(days=365)


def _nccl_backend(group: Any) -> Any:
    if (
        not isinstance(group, torch.distributed.ProcessGroup)
        or torch.device("cuda") not in group._device_types
    ):
        return None
    backend = group._get_backend(torch.device("cuda"))
    backend = getattr(backend, "wrapped_pg", backend)
    return backend if type(backend).__name__ == "ProcessGroupNCCL" else None


def _take_over(group: Any) -> None:
    backend = _nccl_backend(group)
    if backend is None or backend.options._timeout == _NEVER:
        return
    milliseconds = backend.options._timeout // timedelta(milliseconds=1)
    communicator = backend._comm_ptr() if lib.mulligan_attached() else 0
    lib.mulligan_set_timeout(backend.options.config.unsafe_get_ptr(), communicator, milliseconds)
    (getattr(backend, "set_timeout", None) or backend._set_default_timeout)(_NEVER)


def _around_new_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    _take_over(result[0] if isinstance(result, tuple) else result)
    return result


def _around_setting(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    _take_over(
        inspect.signature(original).bind(*args, **kwargs).arguments.get("group") or c10d._get_default_group()
    )


def install() -> None:
    wrap(c10d, "_new_process_group_helper", _around_new_group)
    for module in (c10d, torch.distributed):
        wrap(module, "split_group", _around_new_group)
        wrap(module, "set_timeout", _around_setting)
        wrap(module, "_set_pg_timeout", _around_setting)
