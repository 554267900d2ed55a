"""cuDNN's CTC loss, with labels and lengths on the host or on the device."""

from typing import Any

import torch
from torch import Tensor

from mulligan_sim.libraries import jobs
from mulligan_sim.libraries.calls import Object, implements
from mulligan_sim.libraries.client import require, support
from mulligan_sim.libraries.cudnn import optional_view, require_alike, view

_LONGEST_LABEL = 255  # for the deterministic algorithm


@implements("cudnnSetCTCLossDescriptor(Ex|_v8|_v9)")
def _describe(c: Any) -> None:
    support(c.compType == "CUDNN_DATA_FLOAT", c.compType)
    support(c.normMode.endswith("SOFTMAX"), c.normMode)
    mode = getattr(c, "ctcGradMode", None) or c.gradMode
    zeroes = mode in ("CUDNN_CTC_ZERO_OOB_GRADIENTS", "CUDNN_NOT_PROPAGATE_NAN")
    c.ctcLossDesc.set(zeroes=zeroes, longest=getattr(c, "maxLabelLength", _LONGEST_LABEL))


def _workspace_bytes(activations: Object, labels: int) -> int:
    require(len(activations.shape) == 3, "the activations have not 3 dimensions")
    return int(256 + 4 * activations.shape[0] * (activations.shape[1] + labels))


def _read_labels(activations: Object, *pointers: Any) -> list[list[int]]:
    steps, batch, classes = activations.shape
    label_lengths, input_lengths = (pointer.read(batch) for pointer in pointers[1:])
    require(
        all(0 <= length <= _LONGEST_LABEL for length in label_lengths), "a label's length is out of range"
    )
    require(all(0 <= length <= steps for length in input_lengths), "an input's length is out of range")
    labels = pointers[0].read(sum(label_lengths))
    require(all(0 <= label < classes for label in labels), "a label is out of range")
    return [labels, label_lengths, input_lengths]


@implements("cudnnGetCTCLossWorkspaceSize")
def _size_from_host(c: Any) -> None:
    labels = _read_labels(c.probsDesc, c.labels, c.labelLengths, c.inputLengths)[0]
    c.sizeInBytes.set(_workspace_bytes(c.probsDesc, len(labels)))


@implements("cudnnGetCTCLossWorkspaceSize_v8")
def _size(c: Any) -> None:
    c.sizeInBytes.set(_workspace_bytes(c.probsDesc, c.ctcLossDesc.longest))


def _enqueue(c: Any, count: int, labels: Any, *lengths: Any) -> None:
    if c.gradients:
        require_alike(c.probsDesc, c.gradientsDesc)
    jobs.enqueue(
        c.handle,
        _compute,
        view(c.probsDesc, c.probs),
        labels,
        *lengths,
        jobs.packed(c.costs, torch.float32, c.probsDesc.shape[1]),
        optional_view(c.gradientsDesc, c.gradients),
        c.ctcLossDesc.zeroes,
        scratch=jobs.workspace(c.workspace, c.workSpaceSizeInBytes, _workspace_bytes(c.probsDesc, count)),
    )


@implements("cudnnCTCLoss")
def _loss_from_host(c: Any) -> None:
    given = _read_labels(c.probsDesc, c.hostLabels, c.hostLabelLengths, c.hostInputLengths)
    _enqueue(c, len(given[0]), *given)


@implements("cudnnCTCLoss_v8")
def _loss(c: Any) -> None:
    lengths = (pointer.vector(c.probsDesc.shape[1]) for pointer in (c.labelLengths, c.inputLengths))
    _enqueue(c, c.ctcLossDesc.longest, jobs.OpenEnded(c.labels.vector(1)), *lengths)


def _compute(
    activations: Tensor,
    labels: Any,
    label_lengths: Any,
    input_lengths: Any,
    costs: Tensor,
    gradients: Tensor | None,
    zeroes: bool,
) -> None:
    lengths = [torch.as_tensor(given).tolist() for given in (input_lengths, label_lengths)]
    labels = labels(sum(lengths[1])) if callable(labels) else torch.tensor(labels, dtype=torch.int32)
    given = activations.log_softmax(-1), labels, *lengths
    losses, paths = torch.ops.aten._ctc_loss(*given, 0, False)
    costs.copy_(losses)
    if gradients is not None:
        result = torch.ops.aten._ctc_loss_backward(torch.ones_like(losses), *given, losses, paths, 0, True)
        gradients.copy_(result if zeroes else torch.where(losses.isinf()[:, None], gradients, result))
