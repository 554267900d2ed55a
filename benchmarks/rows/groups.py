"""The stall from a dead context under data, tensor and pipeline parallelism at once."""

import os
from collections.abc import Iterator

from benchmarks import faults
from benchmarks.faults import Way, Workload
from benchmarks.figures import Figure, ratio
from benchmarks.stand import Stand
from mulligan_sim import costs

_RANKS, _GROUPS = 8, 5
_STATE, _STEP_MILLISECONDS = 1e8, 250


def _stalls(stand: Stand, way: Way, groups: int, count: int) -> tuple[list[float], float]:
    """And the length of a step."""
    flags = "--layout", "3d", "--groups", groups, "--state", stand.size(int(_STATE), 10**6)
    workload = Workload(
        "sharded", (*flags, "--seconds", stand.size(_STEP_MILLISECONDS, 20) / 1000), _RANKS, True
    )
    periods = faults.strike(stand, workload, way, stand.size(count, 1), 0)
    return [faults.stall(each, 1) for each in periods], faults.usual(periods[-1])


def measure(stand: Stand) -> Iterator[Figure]:
    if not stand.has(_RANKS):
        return
    name = f"stall from a dead context, {_GROUPS} groups a rank"
    ours, step = _stalls(stand, faults.MULLIGAN, _GROUPS, 5)
    if not stand.real_gpus:
        cost = costs.parse(os.environ.get("MULLIGAN_SIM_COSTS", ""), timed=True)
        least = (
            cost["context"] + cost["communicator"] + cost["connection"] + _STATE / 1e9 / cost["peer"] + step
        )
        beside = "a context, a communicator with its connection, the refill and a step"
        yield Figure(name, "s", ours, beside, [least], "at most 1.2", ratio(ours, [least]) <= 1.2)
    more, _ = _stalls(stand, faults.MULLIGAN, 2 * _GROUPS, 3)
    beside, met = f"{_GROUPS} groups", ratio(more, ours) <= 1.1
    yield Figure(f"the same with {2 * _GROUPS} groups", "s", more, beside, ours, "at most 1.1", met)
    theirs, _ = _stalls(stand, Way("torchrun's restart and load", "torchrun"), _GROUPS, 1)
    yield Figure(
        name, "s", ours, "torchrun's restart and load", theirs, "at most 0.2", ratio(ours, theirs) <= 0.2
    )
