"""An operator call as bytes. A message stands alone: it may be the first that a device ever sees."""

import ctypes
import marshal
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from mulligan_sim.memory import Memory

_HEAD = struct.Struct("<II40s")  # `Message` in simulator/brackets.c
_DEVICE_TENSOR, _HOST_TENSOR, _CONSTANT, _DEVICE = range(4)
_PLAIN = frozenset({int, float, bool, complex, str, type(None)})
_SEQUENCES = (list, tuple)
_MARSHAL_VERSION = 2  # later ones depend on reference counts, so equal calls would differ
_CONSTANTS = {
    name: value
    for name, value in vars(torch).items()
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format)
}
_NAMES = {value: name for name, value in _CONSTANTS.items()}
_CPU = torch.device("cpu")


class Call(NamedTuple):
    name: str  # such as "add.Tensor"
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: list[torch.Tensor | None]  # where the results go, flattened; None for those that need no copy
    random_state: Any = None  # a `generators.State`; once decoded, the seed and the offset
    report: torch.Tensor | None = None  # if given, only describe the results, into this buffer


def encode(call: Call, unconditional: bool) -> bytes:
    """Device addresses appear only in the table of spans, as aligned words."""
    spans: list[int] = []
    payload = (
        call.name,
        _encode(call.args, spans),
        {key: _encode(value, spans) for key, value in call.kwargs.items()},
        _encode(call.outputs, spans),
        _encode(call.random_state, spans),
        _encode(call.report, spans),
    )
    head = _HEAD.pack(len(spans) // 2, unconditional, call.name.encode())
    return head + struct.pack(f"<{len(spans)}Q", *spans) + marshal.dumps(payload, _MARSHAL_VERSION)


def _encode(value: Any, spans: list[int]) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, torch.Tensor):
        if not value.is_cuda:
            dense = value.detach().resolve_conj().resolve_neg().contiguous()
            data = ctypes.string_at(dense.data_ptr(), dense.nbytes)
            return (_HOST_TENSOR, data, _NAMES[value.dtype], tuple(value.shape))
        shape, strides = tuple(value.shape), value.stride()
        size = value.nbytes
        if size and not value.is_contiguous():
            size = value.itemsize * (1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)))
        spans += (value.data_ptr() if size else 0, size)
        marks = value.is_conj() + 2 * value.is_neg()
        return (_DEVICE_TENSOR, len(spans) - 2, _NAMES[value.dtype], shape, strides, marks)
    if isinstance(value, _SEQUENCES):
        return [_encode(item, spans) for item in value]
    if isinstance(value, torch.device):
        return (_DEVICE,)
    if isinstance(value, torch.Generator):
        return None
    if value in _NAMES:
        return (_CONSTANT, _NAMES[value])
    raise NotImplementedError(f"mulligan-sim: cannot send a {type(value).__name__} to the simulated GPU")


def decode(memory: Memory, spans: Sequence[int], payload: bytes) -> Call:
    """The call, with CPU tensors that lie in the device's memory."""

    def restore(value: Any) -> Any:
        if type(value) is list:
            return [restore(item) for item in value]
        if type(value) is not tuple:
            return value
        if value[0] == _DEVICE_TENSOR:
            _, at, dtype, shape, strides, marks = value
            tensor = memory.strided(spans[at], spans[at + 1], _CONSTANTS[dtype], shape, strides)  # type: ignore[arg-type]
            if marks & 1:
                tensor = tensor.conj()
            return torch._neg_view(tensor) if marks & 2 else tensor
        if value[0] == _HOST_TENSOR:
            _, data, dtype, shape = value
            if not data:
                return torch.empty(shape, dtype=getattr(torch, dtype))
            return torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype)).view(shape)
        return _CONSTANTS[value[1]] if value[0] == _CONSTANT else _CPU

    name, args, kwargs, outputs, random_state, report = marshal.loads(payload)
    kwargs = {key: restore(value) for key, value in kwargs.items()}
    if random_state is not None:
        seed, *offsets = map(int, restore(random_state))
        random_state = seed % 2**64, sum(offsets) % 2**64
    return Call(name, restore(args), kwargs, restore(outputs), random_state, restore(report))


def flatten(results: Any) -> list[Any]:
    if isinstance(results, _SEQUENCES):
        return [leaf for item in results for leaf in flatten(item)]
    return [results]


def find_operator(name: str) -> Any:
    base, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, base), overload or "default")
