"""Tells when two ranks make the same update, so that one which fails inside it may take the other's result.

A kernel's arguments are opaque, so updates cannot be compared by what they launch. They are the same if both
are nothing but PyTorch's own code, and that code is given the same.
"""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, compress, count
from typing import Any

import torch

from mulligan.hooks.memory_map import Listing
from mulligan.hooks.shim import lib
from mulligan.hooks.tensors import Range, local_part

UNKNOWN = 0
"""The checksum that matches no other."""
_TORCH = os.path.dirname(torch.__file__) + os.sep


def _is_pytorchs(function: Any) -> bool:
    """Judged by its file, because a wrapper takes on the names of what it wraps."""
    code, inner = getattr(function, "__code__", None), getattr(function, "__wrapped__", None)
    return code is not None and code.co_filename.startswith(_TORCH) and (not inner or _is_pytorchs(inner))


def is_stock(optimizer: torch.optim.Optimizer) -> bool:
    """Whether none of the script's code can run from here to the end of the step."""
    kind, module = type(optimizer), sys.modules["torch.optim.optimizer"]
    hooks = *module._global_optimizer_pre_hooks.values(), *module._global_optimizer_post_hooks.values()
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return (
        kind.__module__.startswith("torch.optim")
        and kind is not torch.optim.LBFGS  # it calls its closure again
        and _is_pytorchs(kind.step)
        and not any(name.startswith("_") and callable(getattr(kind, name, 0)) for name in vars(optimizer))
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and all(getattr(hook, "__module__", "").startswith("mulligan.hooks.") for hook in hooks)
        and not torch._C._len_torch_dispatch_stack()
        and all(type(mode).__name__ == "DeviceContext" for mode in modes)  # a default device
    )


def _settings(optimizer: torch.optim.Optimizer) -> Iterator[Any]:
    yield getattr(optimizer, "grad_scale", None)
    yield getattr(optimizer, "found_inf", None)
    for group in optimizer.param_groups:
        for setting in map(group.get, optimizer.defaults):
            yield from setting if isinstance(setting, tuple | list) else (setting,)
        yield len(group["params"])


def _state(optimizer: torch.optim.Optimizer, parameters: list[torch.Tensor]) -> Iterator[Any]:
    for parameter in parameters:
        yield parameter
        yield from optimizer.state.get(parameter, {}).values()


def _digest(values: Iterable[Any], places: Mapping[int, int]) -> int:
    """Of numbers, and of where tensors lie in the blocks that have `places`."""
    layouts: list[Any] = []
    others: list[Any] = []
    for value in values:
        if (tensor := local_part(value)) is not None:
            if (place := places.get(tensor.untyped_storage().data_ptr())) is None:
                return UNKNOWN
            layouts.append((place, tensor.storage_offset(), tensor.shape, tensor.stride()))
            others.append(tensor.dtype)
        elif isinstance(value, torch.Tensor) and value.is_cpu:
            # More than one number would take an upload, and such an update is not held.
            others.append(torch._C.TensorBase.item(value) if value.numel() == 1 else None)
        elif value is None or isinstance(value, int | float | str):
            others.append(value)
        else:
            return UNKNOWN
    # `hash` is quick, but only integers hash alike in every process. So the other values go as text.
    text = repr((hash(tuple(layouts)), others))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") | 1


class Settings:
    """Checksums all that a stock optimizer reads, but for the bytes of device memory: the proxy adds those.

    The layout of the parameters and of their state on the device is worked out only when it has changed.
    """

    def __init__(self) -> None:
        self._weights: dict[int, int] | None = None
        self._optimizer = self._layout = UNKNOWN
        self._places: dict[int, int] = {}
        self._is_on_host: list[bool] = []
        """For each value of `_state`."""

    def checksum(self, optimizer: torch.optim.Optimizer, inputs: list[Range], listing: Listing) -> int:
        if not lib.mulligan_communicators():
            return UNKNOWN
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        state, addresses = list(_state(optimizer, parameters)), [address for address, size in inputs if size]
        with torch._C.DisableTorchFunction():
            if listing.weights is not self._weights or id(optimizer) != self._optimizer:
                self._lay_out(state, listing.weights)
                self._weights, self._optimizer = listing.weights, id(optimizer)
            places = dict(zip(addresses, count(-1, -1))) | self._places
            # An update may write its gradients. A rank notices that only in those that are not guarded.
            guarded = hash(tuple(map(listing.guarded.__contains__, addresses)))
            values = chain(
                (type(optimizer).__name__, self._layout, guarded),
                _settings(optimizer),
                (parameter.grad for parameter in parameters),
                compress(state, self._is_on_host),
            )
            return _digest(values, places) if self._layout else UNKNOWN

    def _lay_out(self, state: list[Any], weights: dict[int, int]) -> None:
        self._places = {0: 0} | dict(zip(weights, count(1)))  # 0 for no bytes
        tensors = list(map(local_part, state))
        self._is_on_host = [tensor is None for tensor in tensors]
        self._layout = _digest(tensors, self._places)
