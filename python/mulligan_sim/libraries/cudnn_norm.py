"""cuDNN's batch normalization."""

from typing import Any

import torch
from torch import Tensor

from mulligan_sim.libraries import jobs
from mulligan_sim.libraries.calls import Object, implements
from mulligan_sim.libraries.client import require, support
from mulligan_sim.libraries.cudnn import optional_view, require_alike, scale, view


def _check(c: Any, statistics: Object) -> None:
    support(getattr(c, "bnOps", "_BN").endswith("_BN"), "batch normalization with an activation")
    x = c.xDesc
    require(c.handle and len(x.shape) in (4, 5), "the handle is null, or x has not 4 or 5 dimensions")
    kept = len(x.shape) if c.mode.endswith("PER_ACTIVATION") else 2
    shape = (1, *x.shape[1:kept], *[1] * (len(x.shape) - kept))
    wide = "CUDNN_DATA_DOUBLE" if x.type == "CUDNN_DATA_DOUBLE" else "CUDNN_DATA_FLOAT"
    require((statistics.type, statistics.shape) == (wide, shape), "the statistics do not fit x")
    require(getattr(c, "epsilon", 0) >= 0, "epsilon is negative")


def _workspace_bytes(x: Object) -> int:
    return int(256 + 16 * x.shape[1])


def _reserve_bytes(x: Object) -> int:
    """As with the vendor, only some channels-last problems have any."""
    return int(8 * x.shape[1]) if x.strides[1] == 1 < min(x.shape[1], x.strides[2], x.shape[2]) else 0


@implements("cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize")
def _forward_workspace(c: Any) -> None:
    _check(c, c.bnScaleBiasMeanVarDesc)
    c.sizeInBytes.set(_workspace_bytes(c.xDesc))


@implements("cudnnGetBatchNormalizationBackwardExWorkspaceSize")
def _backward_workspace(c: Any) -> None:
    _check(c, c.dBnScaleBiasDesc)
    c.sizeInBytes.set(2 * _workspace_bytes(c.xDesc))


@implements("cudnnGetBatchNormalizationTrainingExReserveSpaceSize")
def _reserve_size(c: Any) -> None:
    c.sizeInBytes.set(_reserve_bytes(c.xDesc))


@implements("cudnnBatchNormalizationForwardInference")
def _inference(c: Any) -> None:
    statistics = c.bnScaleBiasMeanVarDesc
    _check(c, statistics)
    require_alike(c.xDesc, c.yDesc)
    given = [view(statistics, at) for at in (c.bnScale, c.bnBias, c.estimatedMean, c.estimatedVariance)]
    scales = scale(c.xDesc, c.alpha), scale(c.xDesc, c.beta)
    jobs.enqueue(c.handle, _normalize, view(c.xDesc, c.x), view(c.yDesc, c.y), scales, c.epsilon, *given)


@implements("cudnnBatchNormalizationForwardTrainingEx")
def _training(c: Any) -> None:
    statistics = c.bnScaleBiasMeanVarDesc
    _check(c, statistics)
    require_alike(c.xDesc, c.yDesc)
    pairs = (c.resultRunningMean, c.resultRunningVariance), (c.resultSaveMean, c.resultSaveInvVariance)
    jobs.enqueue(
        c.handle,
        _train,
        view(c.xDesc, c.xData),
        view(c.yDesc, c.yData),
        (scale(c.xDesc, c.alpha), scale(c.xDesc, c.beta)),
        c.epsilon,
        c.exponentialAverageFactor,
        [view(statistics, at) for at in (c.bnScale, c.bnBias)],
        *([view(statistics, at) for at in pair] if any(pair) else None for pair in pairs),
        jobs.workspace(c.reserveSpace, c.reserveSpaceSizeInBytes, _reserve_bytes(c.xDesc)),
        scratch=jobs.workspace(c.workspace, c.workSpaceSizeInBytes, _workspace_bytes(c.xDesc)),
    )


@implements("cudnnBatchNormalizationBackwardEx")
def _backward(c: Any) -> None:
    statistics = c.dBnScaleBiasDesc
    _check(c, statistics)
    require_alike(c.xDesc, c.dyDesc, c.dxDesc)
    require(bool(c.savedMean) == bool(c.savedInvVariance), "only one of the saved statistics is given")
    jobs.enqueue(
        c.handle,
        _differentiate,
        [view(c.xDesc, c.xData), view(c.dyDesc, c.dyData), view(c.dxDesc, c.dxData)],
        [view(statistics, at) for at in (c.bnScaleData, c.dBnScaleData, c.dBnBiasData)],
        [optional_view(statistics, at) for at in (c.savedMean, c.savedInvVariance)],
        [scale(c.xDesc, at) for at in (c.alphaDataDiff, c.betaDataDiff, c.alphaParamDiff, c.betaParamDiff)],
        c.epsilon,
        jobs.workspace(c.reserveSpace, c.reserveSpaceSizeInBytes, _reserve_bytes(c.xDesc)),
        scratch=jobs.workspace(c.workSpace, c.workSpaceSizeInBytes, 2 * _workspace_bytes(c.xDesc)),
    )


def _as_channels(x: Tensor, statistic: Tensor) -> Tensor:
    """Each activation that has its own statistics is a channel."""
    return jobs.wide(x) if statistic.numel() == x.size(1) else jobs.wide(x).flatten(1)


def _normalize(x: Tensor, y: Tensor, scales: tuple[float, float], epsilon: float, *given: Tensor) -> None:
    flat = [tensor.flatten() for tensor in given]
    result = torch.ops.aten.native_batch_norm(_as_channels(x, given[0]), *flat, False, 0.0, epsilon)[0]
    jobs.blend(y, result.reshape(y.shape), *scales)


def _train(
    x: Tensor,
    y: Tensor,
    scales: tuple[float, float],
    epsilon: float,
    factor: float,
    affine: list[Tensor],
    running: list[Tensor] | None,
    saved: list[Tensor] | None,
    reserve: Tensor,
) -> None:
    flat = [*(tensor.view(-1) for tensor in (*affine, *(running or ()))), None, None][:4]
    result, *found = torch.ops.aten.native_batch_norm(
        _as_channels(x, affine[0]), *flat, True, factor, epsilon
    )
    jobs.blend(y, result.reshape(y.shape), *scales)
    for target, statistic in zip(saved or (), found, strict=False):
        target.copy_(statistic.view(target.shape))
    reserve.fill_(1)


def _differentiate(
    data: list[Tensor],
    parameters: list[Tensor],
    saved: list[Any],
    scales: list[float],
    epsilon: float,
    _reserve: Tensor,
) -> None:
    weight = parameters[0].flatten()
    x, dy = (_as_channels(tensor, weight) for tensor in data[:2])
    if saved[0] is None:
        saved = torch.ops.aten.native_batch_norm(x, None, None, None, None, True, 0.0, epsilon)[1:]
    dx, *results = torch.ops.aten.native_batch_norm_backward(
        dy, x, weight, None, None, saved[0].flatten(), saved[1].flatten(), True, epsilon, [True] * 3
    )
    jobs.blend(data[2], dx.reshape(data[2].shape), *scales[:2])
    for target, result in zip(parameters[1:], results, strict=True):
        jobs.blend(target, result.view(target.shape), *scales[2:])
