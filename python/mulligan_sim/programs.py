"""Runs a Triton kernel from the source that its module carries, in Triton's own interpreter."""

import functools
import inspect
import itertools
import linecache
import struct
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from mulligan_sim.memory import Memory
from mulligan_sim.operators import ASSERT, NOT_SUPPORTED, DeviceError

_GRID = struct.Struct("<3I")
_SIZE = struct.Struct("<I")
_RENAMED = {"llrint": "round", "nearbyint": "round", "rint": "round", "isinf": "isinf", "finitef": "isfinite"}


def _elementwise(name: str, tl: Any, interpreter: Any) -> Callable[..., Any]:
    function = getattr(torch, _RENAMED.get(name, name), None) or getattr(torch.special, name)

    def call(*operands: Any) -> Any:
        tensors = [interpreter.interpreter_semantic.to_tensor(operand) for operand in operands]
        result = function(*(torch.from_numpy(np.array(tensor.handle.data)) for tensor in tensors)).numpy()
        widest = max(tensors, key=lambda tensor: tensor.handle.data.size)
        kind = tl.int1 if result.dtype == np.bool_ else widest.dtype
        handle = interpreter.TensorHandle(result, kind)
        return tl.tensor(handle, tl.block_type(kind, list(result.shape)) if widest.type.is_block() else kind)

    return call


@functools.cache
def _triton() -> tuple[Any, Any, Any]:
    """The interpreter has no libdevice, so PyTorch's functions of the same names stand in for it."""
    import triton
    import triton.language as tl
    from triton.language.extra import cuda, libdevice
    from triton.runtime import interpreter

    for name in vars(libdevice).copy():
        if name in _RENAMED or (name[0] != "_" and (hasattr(torch, name) or hasattr(torch.special, name))):
            for module in (libdevice, cuda.libdevice):
                setattr(module, name, _elementwise(name, tl, interpreter))
    return triton, tl, interpreter


def _define(source: str, names: dict[str, Any], at_compile_time: bool) -> Any:
    """What `sources.py` calls for each function. The interpreter reads a function's source again."""
    triton, tl, _ = _triton()
    file = f"<kernel {hash(source):x}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope = {"tl": tl, "__name__": __name__, **names}
    exec(compile(source, file, "exec"), scope)
    function = scope[source.partition("(")[0].split()[-1]]
    return triton.constexpr_function(function) if at_compile_time else triton.jit(function)


@functools.cache
def _load(source: str) -> dict[str, Any]:
    _triton()
    scope: dict[str, Any] = {"define": _define}
    exec(source, scope)
    return scope


def _bind(kind: Any, path: tuple[int, ...], constants: dict[Any, Any], given: Iterator[bytes]) -> Any:
    _, tl, interpreter = _triton()
    if path in constants:
        return constants[path] if isinstance(constants[path], tl.constexpr) else tl.constexpr(constants[path])
    if isinstance(kind, tuple):
        return tl.tuple([_bind(each, (*path, index), constants, given) for index, each in enumerate(kind)])
    typed = tl.str_to_ty(kind, None)
    value = np.frombuffer(bytearray(next(given).ljust(8, b"\0")), interpreter._get_np_dtype(typed), 1)
    return tl.tensor(interpreter.TensorHandle(value, typed), typed)


def _run(source: str, grid: Sequence[int], arguments: list[bytes]) -> None:
    program, interpreter, given = _load(source), _triton()[2], iter(arguments)
    function = program["kernel"].rewrite()
    interpreter._patch_lang(function)
    bound = [
        _bind(kind, (index,), program["constants"], given) for index, kind in enumerate(program["types"])
    ]
    names = inspect.signature(function).parameters
    interpreter.interpreter_builder.set_grid_dim(*grid)
    for index in itertools.product(*map(range, grid)):
        interpreter.interpreter_builder.set_grid_idx(*index)
        function(**dict(zip(names, bound, strict=True)))


def compute(memory: Memory, spans: Sequence[int], payload: bytes) -> None:
    """The payload is from `simulator/programs.c`. Device addresses become this process's."""
    at, arguments = _GRID.size, []
    for offset, is_address in zip(spans[::2], spans[1::2], strict=True):
        (size,) = _SIZE.unpack_from(payload, at)
        at += _SIZE.size + size
        arguments.append(payload[at - size : at])
        if is_address:
            arguments[-1] = memory.flat(offset, 1, torch.uint8).data_ptr().to_bytes(8, "little")
    name, _, source = payload[at:].decode().partition("\0")
    try:
        with np.errstate(all="ignore"):
            _run(source, _GRID.unpack_from(payload), arguments)
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        place = traceback.extract_tb(cause.__traceback__)[-1]
        if place.name == "create_assert":
            raise DeviceError(ASSERT, f"device-side assert in {name}: {cause}") from error
        raise DeviceError(
            NOT_SUPPORTED, f"cannot run {name}: {cause!r} in {place.name}: {place.line}"
        ) from error
