"""Keeps the manager of PyTorch's `file_system` sharing strategy inside the job's process tree.

Whichever process first shares a tensor starts it. As the child of a DataLoader worker it would be orphaned
at the end of an epoch, and no checkpoint would hold it.
"""

from collections.abc import Callable

import torch

from mulligan.hooks.wrapping import wrap


def _around_setting(original: Callable[[str], None], new_strategy: str) -> None:
    original(new_strategy)
    if new_strategy == "file_system":
        torch.UntypedStorage._new_using_filename_cpu(1)


def install() -> None:
    wrap(torch.multiprocessing, "set_sharing_strategy", _around_setting)
