"""Tells the shim when the bytes that the script reads back are floats, which may drift in a replay.

Any other answer must replay exactly.
"""

from collections.abc import Callable
from typing import Any

import torch

from mulligan.hooks.shim import lib
from mulligan.hooks.wrapping import wrap

_MEANINGS = {
    torch.float16: lib.MG_FLOAT16,
    torch.bfloat16: lib.MG_BFLOAT16,
    torch.float32: lib.MG_FLOAT32,
    torch.float64: lib.MG_FLOAT64,
}


def _reading(original: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    # A subclass may read anything on its way to the value.
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling()
    if not plain or not tensor.is_cuda or tensor.dtype not in _MEANINGS or tensor.layout != torch.strided:
        return original(tensor, *args, **kwargs)
    previous = lib.mulligan_expect(_MEANINGS[tensor.dtype])
    try:
        return original(tensor, *args, **kwargs)
    finally:
        lib.mulligan_expect(previous)


def install() -> None:
    for name in ("item", "__float__", "tolist", "cpu"):
        wrap(torch.Tensor, name, _reading)
