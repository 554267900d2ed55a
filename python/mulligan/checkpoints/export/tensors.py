"""Reads tensors out of saved memory, and joins the ranks' replicas and shards of one.

The work is done on bytes, with an element's along a last dimension. Every dtype then copies alike, and equal
means the same bits.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mulligan.errors import MulliganError

Runs = tuple[tuple[tuple[int, int], ...], ...]


class RankTensors(NamedTuple):
    """One rank of a checkpoint."""

    description: dict[str, Any]
    read: Callable[[int, int], bytes | bytearray]
    """From an address and a size. It raises MulliganError for memory that the checkpoint lacks."""


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor of an export. It is read only as it is written, since all of them may not fit in memory."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    read_bytes: Callable[[], torch.Tensor]

    @staticmethod
    def of(tensor: torch.Tensor) -> "LazyTensor":
        return LazyTensor(tensor.dtype, tuple(tensor.shape), lambda: tensor.reshape(-1).view(torch.uint8))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> torch.Tensor:
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype)
        return self.read_bytes().view(-1).view(self.dtype).view(self.shape)


class Conflict(Exception):
    """The ranks' values cannot be merged. The message is the end of a sentence about them."""


def _dtype(tensor: dict[str, Any]) -> torch.dtype:
    dtype = getattr(torch, tensor["dtype"], None)
    if not isinstance(dtype, torch.dtype):
        raise MulliganError(f"this PyTorch has no dtype {tensor['dtype']}; export with the job's version")
    return dtype


def _read(saved: RankTensors, tensor: dict[str, Any]) -> torch.Tensor:
    dtype, shape = _dtype(tensor), tensor["shape"]
    width = dtype.itemsize
    result = torch.empty((*shape, width), dtype=torch.uint8)
    if 0 in shape:
        return result
    if "value" in tensor:
        value = tensor["value"]
        number = float.fromhex(value["float"]) if isinstance(value, dict) else value
        return result.copy_(torch.tensor([number], dtype=dtype).view(torch.uint8))
    strides = [stride * width for stride in tensor["stride"]]
    size = width + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    try:
        data = saved.read(tensor["address"] + tensor.get("offset", 0) * width, size)
    except OSError as error:  # a running job may have let it expire
        raise MulliganError(f"cannot read the checkpoint: {error}") from None
    if len(data) != size:
        raise MulliganError(f"the checkpoint gave {len(data)} bytes of a tensor that spans {size}")
    memory = torch.frombuffer(data if isinstance(data, bytearray) else bytearray(data), dtype=torch.uint8)
    return result.copy_(memory.as_strided(result.shape, (*strides, 1)))


def lazy(saved: RankTensors, tensor: dict[str, Any]) -> LazyTensor:
    return LazyTensor(_dtype(tensor), tuple(tensor["shape"]), functools.partial(_read, saved, tensor))


def _part(tensor: dict[str, Any]) -> dict[str, Any]:
    whole = {"shape": tensor["shape"], "runs": [[[0, size]] for size in tensor["shape"]]}
    part: dict[str, Any] = tensor.get("part", whole)
    return part


def _volume(runs: Runs) -> int:
    return math.prod(sum(stop - start for start, stop in dimension) for dimension in runs)


def _overlap(one: Runs, other: Runs) -> bool:
    return all(
        any(max(a[0], b[0]) < min(a[1], b[1]) for a in ours for b in theirs)
        for ours, theirs in zip(one, other, strict=True)
    )


def _paste(whole: torch.Tensor, shard: torch.Tensor, runs: Runs) -> None:
    moves = []
    for dimension in runs:
        ends = itertools.accumulate(stop - start for start, stop in dimension)
        pairs = zip(dimension, ends, strict=True)
        moves.append([(slice(a, b), slice(end - (b - a), end)) for (a, b), end in pairs])
    for move in itertools.product(*moves):
        whole[tuple(to for to, _ in move)] = shard[tuple(source for _, source in move)]


def _gather(
    shards: dict[Runs, LazyTensor], shape: list[int], stride: list[int] | None, width: int
) -> torch.Tensor:
    sizes = shape if stride is None else [math.prod(shape)]
    whole = torch.empty((*sizes, width), dtype=torch.uint8)
    for runs, shard in shards.items():
        _paste(whole, shard.read_bytes(), runs)
    if stride is not None and whole.numel():
        whole = whole.as_strided((*shape, width), (*(s * width for s in stride), 1))
    return whole.contiguous()


class Tensors:
    """Tensors are named by rank and index. One that is asked for twice is shared, as tied weights are."""

    def __init__(self, ranks: Mapping[int, RankTensors]) -> None:
        self._ranks = ranks
        self._joined: dict[tuple[tuple[int, int], ...], LazyTensor] = {}
        self._own: dict[tuple[int, int], LazyTensor] = {}

    def _described(self, rank: int, index: int) -> dict[str, Any]:
        tensor: dict[str, Any] = self._ranks[rank].description["tensors"][index]
        return tensor

    def is_shard(self, rank: int, index: int) -> bool:
        tensor = self._described(rank, index)
        return math.prod(tensor["shape"]) != math.prod(_part(tensor)["shape"])

    def own(self, rank: int, index: int) -> LazyTensor:
        """What this rank holds."""
        if not self.is_shard(rank, index):
            return self.join({rank: index})
        if (rank, index) not in self._own:
            self._own[rank, index] = lazy(self._ranks[rank], self._described(rank, index))
        return self._own[rank, index]

    def join(self, indices: Mapping[int, int], compare: bool = True) -> LazyTensor:
        """The whole tensor. If replicas are not to be compared, the first is used."""
        key = tuple(indices.items())
        if key not in self._joined:
            self._joined[key] = self._join(indices, compare)
        return self._joined[key]

    def _join(self, indices: Mapping[int, int], compare: bool) -> LazyTensor:
        described = {rank: self._described(rank, index) for rank, index in indices.items()}
        lowest, first = next(iter(described.items()))
        if not compare and not self.is_shard(lowest, indices[lowest]):
            described = {lowest: first}
        dtype, shape, stride = _dtype(first), _part(first)["shape"], _part(first).get("stride")
        holders: dict[Runs, list[int]] = {}
        for rank, tensor in described.items():
            part = _part(tensor)
            if (_dtype(tensor), part["shape"], part.get("stride")) != (dtype, shape, stride):
                raise Conflict("has different shapes or dtypes on different ranks")
            runs = tuple(tuple((start, stop) for start, stop in dimension) for dimension in part["runs"])
            if _volume(runs):
                holders.setdefault(runs, []).append(rank)
        overlaps = itertools.starmap(_overlap, itertools.combinations(holders, 2))
        if sum(map(_volume, holders)) != math.prod(shape) or any(overlaps):
            raise Conflict("has shards that do not cover it exactly")
        shards = {}
        for runs, (rank, *replicas) in holders.items():
            shards[runs] = lazy(self._ranks[rank], described[rank])
            if compare and replicas:
                shard = shards[runs].read_bytes()
                for replica in replicas:
                    if not torch.equal(shard, _read(self._ranks[replica], described[replica])):
                        raise Conflict(f"differs between ranks {rank} and {replica}")
        if "part" not in first and len(shards) == 1:
            return next(iter(shards.values()))
        return LazyTensor(
            dtype, tuple(shape), functools.partial(_gather, shards, shape, stride, dtype.itemsize)
        )
