"""Copies schedulers, scalers and optimizers' settings as values that `marshal` takes.

A value is a scalar, or a pair of its kind and its contents. Nothing here touches the device, or runs the
script's code.
"""

import numbers
from collections import Counter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_SCALARS = frozenset((bool, int, float, str, type(None)))
_LONGEST = 1024  # a schedule may be a table with an entry for every step
_FIXED = frozenset(("params", "param_names"))


def plain(value: Any) -> Any:
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is list or kind is tuple or isinstance(value, dict):
        if len(value) > _LONGEST:
            return "missing", f"a table of over {_LONGEST} entries"
        is_flat = _SCALARS.issuperset(map(type, value))
        if kind is list or kind is tuple:
            return kind.__name__, list(value if is_flat else map(plain, value))
        if is_flat:
            items = {key: item if type(item) in _SCALARS else plain(item) for key, item in value.items()}
            return "counter" if kind is Counter else "dict", items
    if isinstance(value, Tensor):
        if not (value.is_cpu and value.numel() == 1):
            return "missing", "a tensor that is not a single number on the host"
        return "number", (str(value.dtype).removeprefix("torch."), list(value.shape), value.item())
    if isinstance(value, float | numbers.Integral):  # NumPy's
        return float(value) if isinstance(value, float) else int(value)
    return "missing", f"a value of type {kind.__name__}"


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """For each group, all that a scheduler may change."""
    return [
        {key: v if type(v) in _SCALARS else plain(v) for key, v in group.items() if key not in _FIXED}
        for group in optimizer.param_groups
    ]


def parts_of(scheduler: Any) -> list[Any]:
    """The schedulers within a SequentialLR or a ChainedScheduler."""
    parts = vars(scheduler).get("_schedulers")
    return list(parts) if type(parts) in (list, tuple) else []


def _is_stock(scheduler: Any) -> bool:
    is_pytorchs = type(scheduler).state_dict.__module__.startswith("torch.optim.")
    return is_pytorchs and all(map(_is_stock, parts_of(scheduler)))


def scheduler_state(scheduler: Any) -> dict[str, Any]:
    is_stock = _is_stock(scheduler)
    rate = scheduler.optimizer.param_groups[0].get("lr")
    return {
        "name": type(scheduler).__name__,
        "state": plain(scheduler.state_dict() if is_stock else LRScheduler.state_dict(scheduler)),
        "is_stock": is_stock,
        "is_on_device": isinstance(rate, Tensor) and not rate.is_cpu,
    }


def _number(tensor: Tensor) -> Any:
    return tensor.item() if tensor.is_cpu else {"address": tensor.data_ptr()}


def overflow_flags(scaler: Any) -> list[Any]:
    """Those that its next `update` will read."""
    states = scaler._per_optimizer_states.values()
    return [_number(flag) for state in states for flag in state["found_inf_per_device"].values()]


def scaler_state(scaler: Any) -> dict[str, Any]:
    """As its `state_dict`, with addresses for what that would read from the device."""
    if not scaler.is_enabled():
        return {}
    is_used = scaler._scale is not None
    return {
        "scale": _number(scaler._scale) if is_used else float(scaler._init_scale),
        "growth_factor": float(scaler.get_growth_factor()),
        "backoff_factor": float(scaler.get_backoff_factor()),
        "growth_interval": int(scaler.get_growth_interval()),
        "_growth_tracker": _number(scaler._growth_tracker) if is_used else int(scaler._init_growth_tracker),
    }
