"""Tells when two ranks make the same update, so that one which fails inside it may take the other's result.

A kernel's arguments are opaque, so updates cannot be compared by what they launch. They are the same if both
are nothing but PyTorch's own code, and that code is given the same.
"""

import hashlib
import os
import sys
from array import array
from collections.abc import Iterator
from typing import Any

import torch

from mulligan.hooks.shim import lib
from mulligan.hooks.tensors import local_part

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


def _operands(optimizer: torch.optim.Optimizer) -> Iterator[Any]:
    """All that a stock optimizer reads."""
    yield getattr(optimizer, "grad_scale", None)
    yield getattr(optimizer, "found_inf", None)
    state = optimizer.state
    for group in optimizer.param_groups:
        for setting in map(group.get, optimizer.defaults):
            yield from setting if isinstance(setting, tuple | list) else (setting,)
        yield len(group["params"])
        for parameter in group["params"]:
            yield parameter
            yield parameter.grad
            yield from state.get(parameter, {}).values()


def checksum(optimizer: torch.optim.Optimizer, blocks: "array[int]") -> int:
    """Covers a stock optimizer's numbers, and where each of its tensors lies in the blocks of a memory map.

    The proxy adds the checksums of those blocks.
    """
    if not lib.mulligan_communicators():
        return UNKNOWN
    entries = list(zip(blocks[0::3], blocks[2::3], strict=True))
    checksummed = [
        address for address, role in entries if role in (lib.MG_ROLE_REPLICATED, lib.MG_ROLE_INPUT)
    ]
    places = {0: 0} | {address: place for place, address in enumerate(checksummed, 1)}  # 0 for no bytes
    # An update may write its gradients. A rank notices that only in those that are not guarded.
    guarded = {address for address, role in entries if role == lib.MG_ROLE_GUARDED}
    layouts: list[Any] = [address in guarded for address in checksummed]
    others: list[Any] = []
    with torch._C.DisableTorchFunction():
        for value in _operands(optimizer):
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
    text = repr((type(optimizer).__name__, hash(tuple(layouts)), others))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") | 1
