"""A library's work for the device: a function and its arguments, in which each `View` becomes a tensor."""

import io
import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mulligan_sim.libraries import client
from mulligan_sim.memory import Memory
from mulligan_sim.operators import ILLEGAL_ADDRESS, NOT_SUPPORTED, DeviceError

_INDIRECT = 1 << 63
_SCRIBBLE_BYTES = 4096


@dataclass(frozen=True)
class View:
    """Device memory. Nobody asks whether it is mapped until the job runs."""

    address: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    indirect: bool = False  # `address` holds a pointer to it

    def __post_init__(self) -> None:
        client.require(min(self.shape + self.strides, default=0) >= 0, "a size or a stride is negative")
        client.require(self.address or not self.size, "a device pointer is null")
        alignment = 8 if self.indirect else self.dtype.itemsize
        client.require(self.address % alignment == 0, f"{self.address:#x} is misaligned")

    @property
    def size(self) -> int:
        last = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize if all(self.shape) else 0


@dataclass(frozen=True)
class OpenEnded:
    """An array whose length is itself on the device. The job gets a function from a length to a tensor."""

    first: View


def packed(address: int, dtype: torch.dtype, *shape: int) -> View:
    return View(int(address), dtype, shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))))


def workspace(address: int, given: int, needed: int) -> View:
    client.require(given >= needed, f"a work area has {given} bytes and needs {needed}")
    return packed(address, torch.uint8, needed)


class _Packer(pickle.Pickler):
    spans: list[int]

    def persistent_id(self, view: object) -> object:
        if isinstance(view, OpenEnded):
            self.spans += (view.first.address, view.first.size)
            return len(self.spans) - 2, view.first.dtype
        if not isinstance(view, View):
            return None
        size = view.size
        self.spans += (view.address, size | _INDIRECT if size and view.indirect else size)
        return len(self.spans) - 2, view.dtype, view.shape, view.strides


def enqueue(handle: Any, function: Callable[..., None], *arguments: Any, scratch: View | None = None) -> None:
    """Has the executor call `function` in the order of the handle's stream, after spoiling `scratch`."""
    if handle.device != client.device:
        raise client.Rejected("the handle was made for another device", client.Reason.FAILED)
    payload = io.BytesIO()
    packer = _Packer(payload)
    packer.spans = []
    packer.dump((function, arguments, scratch))
    client.enqueue(handle.stream, packer.spans, payload.getvalue())


def compute(memory: Memory, spans: Sequence[int], payload: bytes) -> None:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, view: Any) -> Any:
            at, dtype, *layout = view
            if not layout:
                return lambda length: memory.flat(spans[at], length * dtype.itemsize, dtype)
            return memory.strided(spans[at], spans[at + 1], dtype, *layout)

    function, arguments, scratch = Unpacker(io.BytesIO(payload)).load()
    if scratch is not None:
        scratch[:_SCRIBBLE_BYTES] = 0xFF
    name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
    try:
        function(*arguments)
    except IndexError as error:
        raise DeviceError(ILLEGAL_ADDRESS, f"a bad index in {name}: {error}") from error
    except Exception as error:
        raise DeviceError(NOT_SUPPORTED, f"cannot compute {name}: {error!r}") from error


def wide(tensor: torch.Tensor) -> torch.Tensor:
    """16-bit numbers are computed in 32 bits."""
    if tensor.dtype == torch.complex32:
        return tensor.to(torch.complex64)
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def blend(target: torch.Tensor, result: torch.Tensor, alpha: Any = 1, beta: Any = 0) -> None:
    """The target is not read if `beta` is zero."""
    result = result if alpha == 1 else result * alpha
    target.copy_(result if beta == 0 else result + beta * wide(target))
