"""A Triton kernel that moves its tiles with TMA."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

_TILE = 32


@triton.jit
def _double(source, target):  # type: ignore[no-untyped-def]  # Triton would read the annotations
    row, column = tl.program_id(0) * source.block_shape[0], tl.program_id(1) * source.block_shape[1]
    tile = source.load([row, column])
    target.store([row, column], tile + tile)


def doubled(matrix: torch.Tensor) -> torch.Tensor:
    source = matrix.float()
    target = torch.zeros_like(source)
    grid = tuple(side // _TILE for side in matrix.shape)
    _double[grid](*(TensorDescriptor.from_tensor(each, [_TILE, _TILE]) for each in (source, target)))
    return target
