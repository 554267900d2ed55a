"""What full protection adds to steps of 100 ms."""

from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.stand import Stand
from benchmarks.stepping import steady, step_time

_JOBS = (
    (1, 1e9, "after"),
    (2, 1e8, "late"),
    (2, 1e8, "after"),
    (2, 1e9, "late"),
    (2, 1e9, "after"),
    (2, 1e9, "before"),
)
_READS = {"after": "loss read after the update", "before": "loss read before it", "late": "host a step ahead"}


def measure(stand: Stand) -> Iterator[Figure]:
    for ranks, state, read in _JOBS[-1:] if stand.quick else _JOBS:
        if stand.has(ranks):
            flags = "--state", state / stand.size(1, 100), "--read", read
            ours, theirs = steady(stand, True, 450, flags, ranks), steady(stand, False, 135, flags, ranks)
            name = f"step, {ranks} GPU{'s' * (ranks > 1)}, {state / 1e9:g} GB, {_READS[read]}"
            yield step_time(name, ours["seconds"], theirs["seconds"], 1.01)
