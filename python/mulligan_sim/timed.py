"""The hook of the timed mode. No operator is computed, but the fused optimizers leave a mark on what they
update, so that whoever looks for changed memory finds it."""

import functools
from array import array
from collections.abc import Callable
from typing import Any

import torch

from mulligan_sim.launcher import Launcher

_OPTIMIZERS = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_")
_GRADIENTS = 1


def _marking(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def update(*lists: Any, **settings: Any) -> None:
        original(*lists, **settings)
        tensors = [each for place, some in enumerate(lists) if place != _GRADIENTS for each in some]
        tensors = [getattr(each, "_local_tensor", each) for each in tensors]  # a DTensor has no memory
        device = tensors[0].get_device()
        if device >= 0:
            spans = array("Q", [word for each in tensors for word in (each.data_ptr(), each.nbytes)])
            Launcher(device, torch._C._cuda_getCurrentRawStream(device)).mark(spans.tobytes())

    return update


def install() -> None:
    for name in _OPTIMIZERS:
        setattr(torch, name, _marking(getattr(torch, name)))
