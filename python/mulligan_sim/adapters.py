"""Operators that the CPU lacks, or whose contract differs there. Each takes its schema's arguments, with
16-bit tensors already widened, and returns its schema's results: None where one is of no use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten: Any = torch.ops.aten
ADAPTERS: dict[str, Callable[..., Any]] = {}


def _adapts(*names: str) -> Callable[[Callable[..., Any]], None]:
    return lambda function: ADAPTERS.update(dict.fromkeys(names, function))


@_adapts("native_dropout")
def _dropout(x: Tensor, probability: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x, torch.ones_like(x, dtype=torch.bool)
    kept = torch.rand(x.shape) >= probability
    return x * kept * (0 if probability == 1 else 1 / (1 - probability)), kept


@_adapts("_softmax")
def _softmax(x: Tensor, dim: int, _half_to_float: bool) -> Tensor:
    return x.softmax(dim)


@_adapts("_log_softmax")
def _log_softmax(x: Tensor, dim: int, _half_to_float: bool) -> Tensor:
    return x.log_softmax(dim)


@_adapts("log_sigmoid_backward")
def _log_sigmoid_backward(gradient: Tensor, x: Tensor, _buffer: Tensor) -> Tensor:
    return gradient * torch.sigmoid(-x)


@_adapts("_fused_rms_norm")
def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> tuple[Tensor, Tensor]:
    squares = x.square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    inverse = (squares + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return x * inverse if weight is None else x * inverse * weight, inverse


@_adapts("_fused_rms_norm_backward")
def _rms_norm_backward(
    gradient: Tensor, x: Tensor, shape: list[int], inverse: Tensor, weight: Tensor | None, _wanted: list[bool]
) -> tuple[Tensor, Tensor]:
    normal = x * inverse
    scaled = gradient if weight is None else gradient * weight
    along = (scaled * normal).mean(tuple(range(-len(shape), 0)), keepdim=True)
    return (scaled - normal * along) * inverse, (gradient * normal).sum_to_size(shape)


@_adapts("_conv_depthwise2d", "conv_depthwise3d")
def _depthwise(x: Tensor, weight: Tensor, _size: list[int], bias: Tensor | None, *geometry: list[int]) -> Any:
    return aten.convolution(x, weight, bias, *geometry, False, [0], x.size(1))


# Synchronized batch norm.


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.dim() - 2))


@_adapts("batch_norm_stats")
def _statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x, _all_but_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


@_adapts("batch_norm_gather_stats_with_counts")
def _gather_statistics(
    _x: Tensor,
    means: Tensor,
    inverses: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = counts.sum()
    shares = (counts / total).unsqueeze(1)
    mean = (means * shares).sum(0)
    variance = ((inverses**-2 - eps + (means - mean).square()) * shares).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
    if running_variance is not None:
        running_variance.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


@_adapts("batch_norm_elemt")
def _normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse: Tensor, _eps: float
) -> Tensor:
    scaled = (x - _by_channel(mean, x)) * _by_channel(inverse if weight is None else inverse * weight, x)
    return scaled if bias is None else scaled + _by_channel(bias, x)


@_adapts("batch_norm_backward_reduce")
def _reduce_gradient(
    gradient: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    total = gradient.sum(_all_but_channels(x))
    centred = (gradient * (x - _by_channel(mean, x))).sum(_all_but_channels(x))
    return total, centred, centred * inverse, total


@_adapts("batch_norm_backward_elemt")
def _input_gradient(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse: Tensor,
    weight: Tensor | None,
    total: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    count = counts.sum()
    along = (x - _by_channel(mean, x)) * _by_channel(inverse.square() * centred / count, x)
    scale = inverse if weight is None else inverse * weight
    return (gradient - _by_channel(total / count, x) - along) * _by_channel(scale, x)


# Recurrent cells. The workspace carries the gates from the forward pass to the backward pass.


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@_adapts("_thnn_fused_lstm_cell")
def _lstm_cell(
    inputs: Tensor,
    hiddens: Tensor,
    cell: Tensor,
    bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    enter, keep, new, show = (_biased(inputs, bias) + _biased(hiddens, hidden_bias)).chunk(4, 1)
    enter, keep, new, show = enter.sigmoid(), keep.sigmoid(), new.tanh(), show.sigmoid()
    cell = keep * cell + enter * new
    return show * cell.tanh(), cell, torch.cat([enter, keep, new, show], 1)


@_adapts("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(
    of_hidden: Tensor | None,
    of_cell: Tensor | None,
    before: Tensor,
    after: Tensor,
    gates: Tensor,
    _bias: bool,
) -> tuple[Tensor, ...]:
    enter, keep, new, show = gates.chunk(4, 1)
    of_hidden = torch.zeros_like(after) if of_hidden is None else of_hidden
    of_cell = _biased(of_hidden * show * (1 - after.tanh().square()), of_cell)
    parts = [
        aten.sigmoid_backward(of_cell * new, enter),
        aten.sigmoid_backward(of_cell * before, keep),
        aten.tanh_backward(of_cell * enter, new),
        aten.sigmoid_backward(of_hidden * after.tanh(), show),
    ]
    of_gates = torch.cat(parts, 1)
    return of_gates, of_cell * keep, of_gates.sum(0)


@_adapts("_thnn_fused_gru_cell")
def _gru_cell(
    inputs: Tensor,
    hiddens: Tensor,
    state: Tensor,
    bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    x, h = _biased(inputs, bias).chunk(3, 1), _biased(hiddens, hidden_bias).chunk(3, 1)
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    new = (x[2] + reset * h[2]).tanh()
    return new + keep * (state - new), torch.cat([reset, keep, new, state, h[2]], 1)


@_adapts("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(gradient: Tensor, workspace: Tensor, _bias: bool) -> tuple[Tensor, ...]:
    reset, keep, new, state, hidden_new = workspace.chunk(5, 1)
    of_keep = aten.sigmoid_backward(gradient * (state - new), keep)
    of_new = aten.tanh_backward(gradient * (1 - keep), new)
    of_reset = aten.sigmoid_backward(of_new * hidden_new, reset)
    of_inputs = torch.cat([of_reset, of_keep, of_new], 1)
    of_hiddens = torch.cat([of_reset, of_keep, of_new * reset], 1)
    return of_inputs, of_hiddens, gradient * keep, of_inputs.sum(0), of_hiddens.sum(0)
