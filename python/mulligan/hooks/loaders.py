"""Tells the agent when a signal kills a DataLoader's worker, which PyTorch turns into a plain exception."""

import os
import re
from collections.abc import Callable
from typing import Any

from torch.utils.data import dataloader
from torch.utils.data._utils import signal_handling

from mulligan.hooks.shim import lib
from mulligan.hooks.wrapping import wrap


def install() -> None:
    wrap(signal_handling, "_error_if_any_worker_fails", _around_check)
    wrap(dataloader._MultiProcessingDataLoaderIter, "_mark_worker_as_unavailable", _around_marking)


def _around_check(original: Callable[[], None]) -> None:
    """PyTorch's handler of SIGCHLD. It names the worker, and does not reap it."""
    try:
        original()
    except RuntimeError as error:
        for pid in re.findall(r"\(pid (\d+)\) is killed by signal", str(error)):
            if ended := os.waitid(os.P_PID, int(pid), os.WEXITED | os.WNOHANG | os.WNOWAIT):
                lib.mulligan_worker_died(ended.si_status)
        raise


def _around_marking(
    original: Callable[..., None], batches: Any, worker_id: int, shutdown: bool = False
) -> None:
    """How a loader finds out if it is on another thread, or if its workers are a fork server's children."""
    if not shutdown and (code := batches._workers[worker_id].exitcode or 0) < 0:
        lib.mulligan_worker_died(-code)
    original(batches, worker_id, shutdown)
