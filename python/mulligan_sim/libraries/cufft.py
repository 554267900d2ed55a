"""cuFFT's extensible plans, the only kind that PyTorch makes."""

import math
from typing import Any

import torch
from torch import Tensor

from mulligan_sim.libraries import jobs
from mulligan_sim.libraries.calls import dtype_of, implements
from mulligan_sim.libraries.client import Reason, Rejected, require, support

_FORWARD, _INVERSE = -1, 1


@implements("cufftSetAutoAllocation")
def _set_allocation(c: Any) -> None:
    c.plan.set(allocates=bool(c.autoAllocate))


@implements("cufftSetWorkArea")
def _set_work_area(c: Any) -> None:
    c.plan.set(work_area=int(c.workArea), allocates=False)


def _side(c: Any, sizes: list[int], side: str, dtype: torch.dtype, halved: bool) -> tuple[Any, ...]:
    """The type, shape and strides of the input or the output."""
    shape = [*sizes[:-1], sizes[-1] // 2 + 1 if halved else sizes[-1]]
    embedding, stride, distance = (getattr(c, side + name) for name in ("nembed", "stride", "dist"))
    if not embedding:
        return dtype, (c.batch, *shape), jobs.packed(256, dtype, c.batch, *shape).strides
    outer = embedding.read(c.rank)
    require(stride > 0 and all(n <= room for n, room in zip(shape[1:], outer[1:], strict=True)), "bad layout")
    return dtype, (c.batch, *shape), (distance, *(stride * math.prod(outer[i + 1 :]) for i in range(c.rank)))


@implements("cufftXtMakePlanMany")
def _make_plan(c: Any) -> None:
    if "sizes" in vars(c.plan):
        raise Rejected("the plan has been made already", Reason.NOT_INITIALIZED)
    require(1 <= c.rank <= 3 and c.batch > 0, "the rank or the batch is out of range")
    sizes = c.n.read(c.rank)
    source, target, execution = map(dtype_of, (c.inputtype, c.outputtype, c.executiontype))
    require(min(sizes) > 0 and execution.is_complex, "a size is not positive, or the execution type is real")
    types = {source, target}
    require(execution in types and types <= {execution, execution.to_real()}, "the types do not fit")
    support(execution != torch.complex32 or all(n & (n - 1) == 0 for n in sizes), "this size in 16 bits")
    sides = (
        _side(c, sizes, "i", source, not target.is_complex),
        _side(c, sizes, "o", target, not source.is_complex),
    )
    needed = c.batch * math.prod(sizes) * execution.itemsize
    c.workSize.set(needed)
    c.plan.set(sizes=sizes, sides=sides, needed=needed, alignment=execution.itemsize)


@implements("cufftXtExec")
def _execute(c: Any) -> None:
    plan = c.plan
    source, target = (
        jobs.View(int(at), *side) for at, side in zip((c.input, c.output), plan.sides, strict=True)
    )
    require(c.input % plan.alignment == c.output % plan.alignment == 0, "data must be aligned as if complex")
    if source.dtype == target.dtype:
        require(c.direction in (_FORWARD, _INVERSE), f"{c.direction} is no direction")
    else:
        support(c.input != c.output, "a real transform in place")
    scratch = None if plan.allocates else jobs.workspace(plan.work_area, plan.needed, plan.needed)
    jobs.enqueue(plan, _transform, source, target, plan.sizes, c.direction, scratch=scratch)


def _transform(source: Tensor, target: Tensor, sizes: list[int], direction: int) -> None:
    axes = list(range(1, source.dim()))
    if not source.is_complex():
        target.copy_(torch.fft.rfftn(jobs.wide(source), dim=axes))
    elif not target.is_complex():
        target.copy_(torch.fft.irfftn(jobs.wide(source), sizes, axes, norm="forward"))
        torch.view_as_real(source).fill_(math.nan)  # the vendor may overwrite this input
    elif direction == _FORWARD:
        target.copy_(torch.fft.fftn(jobs.wide(source), dim=axes))
    else:
        target.copy_(torch.fft.ifftn(jobs.wide(source), dim=axes, norm="forward"))
