"""cuDNN's spatial transformer, which PyTorch uses for `grid_sample` with aligned corners."""

from typing import Any

import torch
from torch import Tensor

from mulligan_sim.libraries import jobs
from mulligan_sim.libraries.calls import Object, Pointer, dtype_of, implements
from mulligan_sim.libraries.client import require, support
from mulligan_sim.libraries.cudnn import require_alike, scale, view

_BILINEAR_WITH_ZEROS = (0, 0, True)


@implements("cudnnSetSpatialTransformerNdDescriptor")
def _describe(c: Any) -> None:
    support(c.nbDims == 4, "a transformer that has not 4 dimensions")
    c.stDesc.set(dtype=dtype_of(c.dataType), shape=tuple(c.dimA.read(c.nbDims)))


def _grid(transformer: Object, pointer: Pointer) -> jobs.View:
    batch, _, height, width = transformer.shape
    return jobs.packed(pointer, transformer.dtype, batch, height, width, 2)


def _theta(transformer: Object, pointer: Pointer) -> jobs.View:
    return jobs.packed(pointer, transformer.dtype, transformer.shape[0], 2, 3)


@implements("cudnnSpatialTfGridGeneratorForward")
def _generator_forward(c: Any) -> None:
    jobs.enqueue(c.handle, _generate, _theta(c.stDesc, c.theta), _grid(c.stDesc, c.grid), c.stDesc.shape)


@implements("cudnnSpatialTfGridGeneratorBackward")
def _generator_backward(c: Any) -> None:
    jobs.enqueue(c.handle, _of_theta, _grid(c.stDesc, c.dgrid), _theta(c.stDesc, c.dtheta), c.stDesc.shape)


@implements("cudnnSpatialTfSamplerForward")
def _sampler_forward(c: Any) -> None:
    require(c.yDesc.shape == c.stDesc.shape, "y does not fit the transformer")
    scales = scale(c.xDesc, c.alpha), scale(c.xDesc, c.beta)
    jobs.enqueue(c.handle, _sample, view(c.xDesc, c.x), _grid(c.stDesc, c.grid), view(c.yDesc, c.y), scales)


@implements("cudnnSpatialTfSamplerBackward")
def _sampler_backward(c: Any) -> None:
    require(c.dyDesc.shape == c.stDesc.shape, "dy does not fit the transformer")
    require_alike(c.xDesc, c.dxDesc)
    given = view(c.dyDesc, c.dy), view(c.xDesc, c.x), _grid(c.stDesc, c.grid)
    scales = [scale(c.xDesc, at) for at in (c.alpha, c.beta, c.alphaDgrid, c.betaDgrid)]
    jobs.enqueue(c.handle, _of_sample, given, view(c.dxDesc, c.dx), _grid(c.stDesc, c.dgrid), scales)


def _generate(theta: Tensor, grid: Tensor, shape: tuple[int, ...]) -> None:
    grid.copy_(torch.affine_grid_generator(jobs.wide(theta), shape, True))


def _of_theta(of_grid: Tensor, of_theta: Tensor, shape: tuple[int, ...]) -> None:
    of_theta.copy_(torch.ops.aten.affine_grid_generator_backward(jobs.wide(of_grid), shape, True))


def _sample(x: Tensor, grid: Tensor, y: Tensor, scales: tuple[float, float]) -> None:
    jobs.blend(y, torch.grid_sampler_2d(jobs.wide(x), jobs.wide(grid), *_BILINEAR_WITH_ZEROS), *scales)


def _of_sample(given: tuple[Tensor, ...], of_x: Tensor, of_grid: Tensor, scales: list[float]) -> None:
    results = torch.ops.aten.grid_sampler_2d_backward(
        *map(jobs.wide, given), *_BILINEAR_WITH_ZEROS, [True] * 2
    )
    jobs.blend(of_x, results[0], *scales[:2])
    jobs.blend(of_grid, results[1], *scales[2:])
