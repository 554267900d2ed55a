"""The arithmetic and data movement of NCCL operations, once every rank has posted its part."""

import functools
import os
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch

from mulligan_sim.memory import Memory

Kind = IntEnum(
    "Kind",
    "ALL_REDUCE BROADCAST REDUCE ALL_GATHER REDUCE_SCATTER ALL_TO_ALL GATHER SCATTER SEND RECEIVE",
    start=0,
)

_NONE, _ONE, _ALL, _ONE_AT_ROOT, _ALL_AT_ROOT = range(5)
# How many blocks a rank sends and receives.
_BLOCKS: dict[int, tuple[int, int]] = {
    Kind.ALL_REDUCE: (_ONE, _ONE),
    Kind.BROADCAST: (_ONE_AT_ROOT, _ONE),
    Kind.REDUCE: (_ONE, _ONE_AT_ROOT),
    Kind.ALL_GATHER: (_ONE, _ALL),
    Kind.REDUCE_SCATTER: (_ALL, _ONE),
    Kind.ALL_TO_ALL: (_ALL, _ALL),
    Kind.GATHER: (_ONE, _ALL_AT_ROOT),
    Kind.SCATTER: (_ALL_AT_ROOT, _ONE),
    Kind.SEND: (_ONE, _NONE),
    Kind.RECEIVE: (_NONE, _ONE),
}

_SUM, _PRODUCT, _MAX, _MIN, _AVERAGE, _PREMULTIPLIED_SUM = range(6)
_COMBINE: dict[int, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    _PRODUCT: torch.mul,
    _MAX: torch.maximum,
    _MIN: torch.minimum,
}
# In the order of ncclDataType_t. PyTorch has no arithmetic on wide unsigned types, so they pass as signed.
_TYPES = (
    *(torch.int8, torch.uint8, torch.int32, torch.int32, torch.int64, torch.int64),
    *(torch.float16, torch.float32, torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2),
)
_UNSIGNED = (3, 5)


class Part(NamedTuple):
    """One rank's side of an operation, as `simulator/collectives.c` posts it."""

    memory: Memory
    ticket: int
    kind: int
    elements: int
    type: int
    reduction: int
    root: int  # or the peer
    send: int
    receive: int
    multiplier: int
    order: int

    @property
    def size(self) -> int:
        return self.elements * _TYPES[self.type].itemsize

    @property
    def signature(self) -> tuple[int, ...]:
        """What the ranks must agree on."""
        return self.kind, self.elements, self.type, self.reduction, self.root

    def sent(self, block: int = 0) -> torch.Tensor:
        return self.memory.flat(self.send + block * self.size, self.size, torch.uint8)

    def received(self, block: int = 0) -> torch.Tensor:
        return self.memory.flat(self.receive + block * self.size, self.size, torch.uint8)

    def is_valid(self, ranks: int) -> bool:
        limits = {"kind": len(Kind), "type": len(_TYPES), "reduction": _PREMULTIPLIED_SUM + 1, "root": ranks}
        return self.elements > 0 and all(0 <= getattr(self, name) < end for name, end in limits.items())

    def extents(self, rank: int, ranks: int) -> tuple[int, int]:
        """How many bytes this rank sends, and how many it receives."""
        blocks = (0, 1, ranks, int(rank == self.root), ranks * (rank == self.root))
        sent, received = _BLOCKS[self.kind]
        return blocks[sent] * self.size, blocks[received] * self.size

    def spoil(self, rank: int, ranks: int) -> int:
        """Returns how many bytes of the output are garbage."""
        size = 0 if self.kind == Kind.BROADCAST and rank == self.root else self.extents(rank, ranks)[1]
        self.memory.spoil(self.receive, size)
        return size


def perform(parts: Sequence[Part]) -> None:
    """`parts` are in rank order. Any of them may be in place."""
    kind, root = parts[0].kind, parts[parts[0].root]
    if kind in (Kind.ALL_REDUCE, Kind.REDUCE):
        result = _reduce(parts, 0)
        for part in parts if kind == Kind.ALL_REDUCE else [root]:
            part.received().copy_(result)
    elif kind == Kind.REDUCE_SCATTER:
        results = [_reduce(parts, rank) for rank in range(len(parts))]
        for part, result in zip(parts, results, strict=True):
            part.received().copy_(result)
    elif kind in (Kind.BROADCAST, Kind.SCATTER):
        for rank, part in enumerate(parts):
            part.received().copy_(root.sent(rank if kind == Kind.SCATTER else 0))
    elif kind in (Kind.ALL_GATHER, Kind.GATHER):
        for part in parts if kind == Kind.ALL_GATHER else [root]:
            for rank, source in enumerate(parts):
                part.received(rank).copy_(source.sent())
    else:
        blocks = [[source.sent(rank).clone() for source in parts] for rank in range(len(parts))]
        for part, incoming in zip(parts, blocks, strict=True):
            for rank, block in enumerate(incoming):
                part.received(rank).copy_(block)


def _reduce(parts: Sequence[Part], block: int) -> torch.Tensor:
    """In a fixed order, and once for all ranks, so that they get equal bits."""
    if os.environ.get("MULLIGAN_SIM_PLACEMENT") == "1":  # as NCCL's rings follow the topology
        parts = sorted(parts, key=lambda part: part.order)
    reduction, dtype = parts[0].reduction, _TYPES[parts[0].type]
    wide = torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
    values = [part.sent(block).view(dtype).to(wide) for part in parts]
    if reduction == _PREMULTIPLIED_SUM:
        scalars = [torch.tensor([part.multiplier]).view(dtype)[0].to(wide) for part in parts]
        values = [value * scalar for value, scalar in zip(values, scalars, strict=True)]
    unsigned = parts[0].type in _UNSIGNED
    # Flipping the top bit turns the order of unsigned numbers into that of signed ones.
    flip = torch.iinfo(dtype).min if unsigned and reduction in (_MAX, _MIN) else 0
    if flip:
        values = [value ^ flip for value in values]
    result = functools.reduce(_COMBINE.get(reduction, torch.add), values)
    if flip:
        result = result ^ flip
    if reduction == _AVERAGE and unsigned:
        numbers = result.numpy().view(f"u{dtype.itemsize}") // len(parts)
        result = torch.from_numpy(numbers.view(f"i{dtype.itemsize}"))
    elif reduction == _AVERAGE:
        result = result.div(len(parts), rounding_mode=None if dtype.is_floating_point else "trunc")
    return result.to(dtype).view(torch.uint8)
