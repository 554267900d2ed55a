"""Wraps the tensor methods that read from the GPU, such as `item`, to tell the shim what each one reads.

It wraps methods, and not the operators below them, because `copy_` is too frequent for a kernel in Python.
The proxy classifies any other read-back by its bytes.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import has_torch_function_unary

from mulligan.hooks.nan_tests import NAN_TESTS, flag_history
from mulligan.hooks.read_backs import FLOATS, GRAPH, read, reading
from mulligan.hooks.shim import lib
from mulligan.hooks.wrapping import AnyFunction, uncompiled

_PLAIN = Tensor, torch.nn.Parameter


def _is_on_device(tensor: Any) -> bool:
    """An override of `__torch_function__` calls the method again with overrides off. That call counts."""
    return (
        not torch.compiler.is_compiling()
        and not has_torch_function_unary(tensor)
        and tensor.is_cuda
        and tensor.layout == torch.strided
        and lib.mulligan_attached()  # or else the tensor is a fake one
    )


def _is_single(tensor: Tensor) -> bool:
    return type(count := tensor.numel()) is int and count == 1  # a symbolic size must not be compared


def _describe(tensor: Tensor, is_converted: bool = False) -> Any:
    dtype, has_graph = tensor.dtype, GRAPH.is_open
    if dtype.is_floating_point or dtype.is_complex:
        # A subclass may hold its values in any form.
        is_plain = not is_converted and (type(tensor) in _PLAIN or _is_single(tensor))
        return reading(FLOATS.get(dtype, lib.MG_DATA) if is_plain else lib.MG_DATA, has_graph=has_graph)
    if dtype == torch.bool and _is_single(tensor):  # a branch on a comparison is no worse than one on a float
        return reading(lib.MG_DATA)
    is_kept = type(tensor) in _PLAIN and tensor.nbytes <= lib.MG_COPY_CHUNK
    return reading(lib.MG_INTEGERS, has_graph=has_graph, is_kept=is_kept)


def _read_flag(original: AnyFunction, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    caller = sys._getframe(2)
    history = flag_history(caller.f_code, caller.f_lasti)
    usual = history.usual
    described = _describe(tensor) if usual is None else NAN_TESTS.describe_flag(tensor, usual)
    value = read(described, original, tensor, *args, **kwargs)
    (number,) = torch.utils._pytree.tree_leaves(value)
    NAN_TESTS.note_read(history, number.item() if hasattr(number, "item") else number)
    return value


def _around_read(original: AnyFunction) -> AnyFunction:
    @uncompiled
    def method(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_on_device(tensor):
            return original(tensor, *args, **kwargs)
        if id(tensor) in NAN_TESTS.overflow_flags:
            described = reading(lib.MG_OVERFLOW_FLAG, is_kept=True, is_binding=True)
        elif NAN_TESTS.unread > 0 and _is_single(tensor):
            return _read_flag(original, tensor, *args, **kwargs)
        else:
            described = _describe(tensor)
        return read(described, original, tensor, *args, **kwargs)

    return method


def _is_host(value: object) -> bool:
    if isinstance(value, torch.device):
        return value.type == "cpu"
    if isinstance(value, str):
        return value.startswith("cpu")
    return isinstance(value, Tensor) and not has_torch_function_unary(value) and value.is_cpu


def _around_to(original: AnyFunction) -> AnyFunction:
    @uncompiled
    def method(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        options = (*args, *kwargs.values()) if kwargs else args
        if not (any(map(_is_host, options)) and _is_on_device(tensor)):
            return original(tensor, *args, **kwargs)
        # A copy that blocks is converted on the host, and any other on the device.
        dtypes = {getattr(each, "dtype", each) for each in options if isinstance(each, torch.dtype | Tensor)}
        is_converted = any(each is True for each in options) and bool(dtypes - {tensor.dtype})
        return read(_describe(tensor, is_converted), original, tensor, *args, **kwargs)

    return method


def _around_copy(original: AnyFunction) -> AnyFunction:
    @uncompiled
    def method(target: Any, *args: Any, **kwargs: Any) -> Any:
        source = args[0] if args else None
        if not (_is_host(target) and isinstance(source, Tensor) and _is_on_device(source)):
            return original(target, *args, **kwargs)
        is_converted = source.dtype != target.dtype and any((*args[1:], *kwargs.values()))
        return read(_describe(source, is_converted), original, target, *args, **kwargs)

    return method


def _around_storage_copy(original: AnyFunction) -> AnyFunction:
    """`torch.save` reads whole storages in this way."""

    @uncompiled
    def method(*args: Any, **kwargs: Any) -> Any:
        if not lib.mulligan_attached():
            return original(*args, **kwargs)
        return read(reading(lib.MG_DATA), original, *args, **kwargs)

    return method


def _replace(owner: type, name: str, around: Callable[[AnyFunction], AnyFunction]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, method := functools.wraps(original)(around(original)))
    # A lazy module's parameters allow only the methods in this list, compared by identity.
    lazy: Any = torch.nn.UninitializedParameter
    if original in lazy._allowed_methods:
        lazy._allowed_methods.append(method)


def install() -> None:
    GRAPH.install()
    for name in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__", "__index__"):
        _replace(Tensor, name, _around_read)
    _replace(Tensor, "to", _around_to)
    _replace(Tensor, "copy_", _around_copy)
    _replace(torch.UntypedStorage, "copy_", _around_storage_copy)
    register_optimizer_step_post_hook(uncompiled(_after_update))


def _after_update(*_: object) -> None:
    GRAPH.close()
    NAN_TESTS.clear()
