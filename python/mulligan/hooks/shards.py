"""Which part of a whole tensor a rank holds, for DTensor and for the first FSDP's flat parameters."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

Runs = list[range]
"""Indices along one dimension, in the order in which the shard has them."""


def _chunk(runs: Runs, chunks: int, which: int) -> Runs:
    """As `torch.chunk` cuts: the last ones may be short or empty."""
    size = -(-sum(map(len, runs)) // chunks)
    start, taken = which * size, []
    for run in runs:
        taken.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [run for run in taken if run]


def dtensor_part(
    local: Sequence[int],
    whole: Sequence[int],
    placements: Sequence[Any],
    mesh: Sequence[int],
    coordinate: Sequence[int],
) -> dict[str, Any] | None:
    """None if the local tensor is not simply some of the whole's elements.

    PyTorch's own function makes tensors, perhaps on the device, and gives a strided shard only one offset.
    """
    if len(coordinate) != len(mesh):
        return None
    dimensions = [[range(size)] for size in whole]
    for placement, ranks, rank in zip(placements, mesh, coordinate, strict=True):
        kind = type(placement).__name__
        if kind in ("Shard", "_StridedShard"):
            runs, pieces = dimensions[placement.dim], int(getattr(placement, "split_factor", 1))
            dimensions[placement.dim] = [
                run for piece in range(pieces) for run in _chunk(_chunk(runs, pieces, piece), ranks, rank)
            ]
        elif kind != "Replicate":
            return None
    sizes = [sum(map(len, runs)) for runs in dimensions]
    if sizes != list(local) and not (0 in sizes and 0 in local):
        return None
    return {"shape": list(whole), "runs": [[[run.start, run.stop] for run in runs] for runs in dimensions]}


class Original(NamedTuple):
    """A parameter that the first FSDP has put into a flat one."""

    owners: list[tuple[nn.Module, str]]
    start: int
    """Of this rank's elements, in its shard of the flat parameter."""
    elements: int
    part: dict[str, Any] | None


def originals(flat: Any) -> Iterator[Original]:
    for index, (info, shard) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        owners = [(info.module, info.param_name)]
        owners += [
            (tied.module, tied.param_name)
            for tied in flat._shared_param_infos
            if tied.prim_module is info.module and tied.prim_param_name == info.param_name
        ]
        runs = [[shard.intra_param_start_idx, shard.intra_param_end_idx + 1]] if shard.in_shard else []
        part = {"shape": list(flat._shapes[index]), "runs": [runs], "stride": list(flat._strides[index])}
        # An extension means that what was flattened was itself a shard.
        plain = flat._param_extensions[index] is None
        yield Original(owners, shard.offset_in_shard or 0, shard.numel_in_shard or 0, part if plain else None)
