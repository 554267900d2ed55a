"""cuDNN's tensor and dropout descriptors."""

from typing import Any

import torch

from mulligan_sim.libraries import jobs
from mulligan_sim.libraries.calls import Object, Pointer, dtype_of, implements
from mulligan_sim.libraries.client import require

_MOST_DIMENSIONS = 8
_STATE_BYTES = 2048


def view(tensor: Object, pointer: Pointer) -> jobs.View:
    return jobs.View(int(pointer), dtype_of(tensor.type), tensor.shape, tensor.strides)


def optional_view(tensor: Object, pointer: Pointer) -> jobs.View | None:
    return view(tensor, pointer) if pointer else None


def scale(tensor: Object, pointer: Pointer) -> Any:
    """An alpha or a beta, which are always on the host."""
    return pointer.scalar(torch.float64 if tensor.type == "CUDNN_DATA_DOUBLE" else torch.float32)


def require_alike(first: Object, *others: Object) -> None:
    alike = all((other.type, other.shape) == (first.type, first.shape) for other in others)
    require(alike, "tensors differ in type or in shape")


@implements("cudnnSetTensorNdDescriptor")
def _set_tensor(c: Any) -> None:
    require(1 <= c.nbDims <= _MOST_DIMENSIONS, f"a tensor cannot have {c.nbDims} dimensions")
    shape, strides = tuple(c.dimA.read(c.nbDims)), tuple(c.strideA.read(c.nbDims))
    require(min(shape + strides) > 0, "sizes and strides must be positive")
    c.tensorDesc.set(type=c.dataType, shape=shape, strides=strides)


@implements("cudnnGetTensorNdDescriptor")
def _get_tensor(c: Any) -> None:
    tensor = c.tensorDesc
    c.dataType.set(tensor.type)
    c.nbDims.set(len(tensor.shape))
    c.dimA.write(tensor.shape[: c.nbDimsRequested])
    c.strideA.write(tensor.strides[: c.nbDimsRequested])


@implements("cudnnSetFilterNdDescriptor")
def _set_filter(c: Any) -> None:
    require(3 <= c.nbDims <= _MOST_DIMENSIONS, f"a filter cannot have {c.nbDims} dimensions")
    c.filterDesc.set(type=c.dataType, format=c.format, shape=c.filterDimA.read(c.nbDims))


@implements("cudnnGetFilterNdDescriptor")
def _get_filter(c: Any) -> None:
    c.dataType.set(c.filterDesc.type)
    c.format.set(c.filterDesc.format)
    c.nbDims.set(len(c.filterDesc.shape))
    c.filterDimA.write(c.filterDesc.shape[: c.nbDimsRequested])


@implements("cudnnDropoutGetStatesSize")
def _states_size(c: Any) -> None:
    require(c.handle, "the handle is null")
    c.sizeInBytes.set(_STATE_BYTES)


@implements("cudnnRestoreDropoutDescriptor")
def _restore_dropout(c: Any) -> None:
    require(c.handle and 0 <= c.dropout <= 1, "the handle is null, or the probability is none")
    require(c.stateSizeInBytes >= _STATE_BYTES, "the states are too small")
    c.dropoutDesc.set(probability=c.dropout, states=jobs.packed(c.states, torch.int64, _STATE_BYTES // 8))


@implements("cudnnSetDropoutDescriptor")
def _set_dropout(c: Any) -> None:
    if c.states:
        _restore_dropout(c)
        jobs.enqueue(c.handle, _reseed, c.dropoutDesc.states, c.seed)
    else:
        c.dropoutDesc.set(probability=c.dropout, states=None)


def _reseed(states: torch.Tensor, seed: int) -> None:
    """The first word is the seed, and the second counts the calls that have drawn from it."""
    states.zero_()
    states[0] = seed
