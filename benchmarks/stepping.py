"""Times the steady steps of `jobs/training.py`, with Mulligan and without."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any

from benchmarks.figures import Figure
from benchmarks.stand import Stand, script
from mulligan_sim.costs import TABLE

WARM_UP = 40  # past the validations of steps 1 and 32; the next is at step 512
_PARTS = 9
_SHARD_GB = 7 * 12 / 8
LARGE_MODEL = "--state", 2e9, "--parallel", "fsdp", "--layers", 32, "--seconds", 1
"""Two of a 7B model's eight ranks, if they run on `for_large_model`'s stand."""


def for_large_model(stand: Stand) -> Stand:
    """Bytes move so much slower that each rank's 1 GB stands for its whole shard."""
    rates = (f"{name}={cost.value / _SHARD_GB}" for name, cost in TABLE.items() if cost.unit == "GB/s")
    return dataclasses.replace(stand, more_costs=",".join(rates))


def stretches(
    stand: Stand,
    protected: bool,
    steps: int,
    count: int,
    flags: Sequence[object],
    ranks: int = 1,
    warm_up: int = WARM_UP,
) -> list[dict[str, Any]]:
    """The reports of `count` stretches of so many steps, between which the job pauses."""
    first = stand.size(warm_up if protected else warm_up // 4 + 1, 3)
    pauses = [first + number * stand.size(steps, _PARTS) for number in range(count + 1)]
    command = script("training", "--steps", pauses[-1], *flags, "--pauses", *pauses, ranks=ranks)
    # As at full size, the gradients must not fit the budget. The timed mode runs no kernel that would fill
    # DDP's buckets, but does copy them to the gradients, where a validation would find its own pattern.
    mulligan, reports = ["--copy-budget", 0] if stand.quick else [], []
    with stand.start(command, mulligan if protected else None, ranks, timed=True) as job:
        for report in job.reports():
            if protected:
                job.check_protection(is_sharded="fsdp" in flags or "tensor" in flags)
            job.go_on()
            reports.append(report)
    return reports[1:]


def steady(
    stand: Stand, protected: bool, steps: int, flags: Sequence[object], ranks: int = 1
) -> dict[str, Any]:
    return stretches(stand, protected, steps, 1, flags, ranks)[0]


def step_time(name: str, ours: Sequence[float], theirs: Sequence[float], most: float | None) -> Figure:
    """Each sample is the mean of a ninth of the run."""

    def parts(seconds: Sequence[float]) -> list[float]:
        size = len(seconds) // _PARTS
        return [1000 * statistics.fmean(seconds[at * size : (at + 1) * size]) for at in range(_PARTS)]

    with_it, without = parts(ours), parts(theirs)
    target, met = ("", None) if most is None else (f"at most {most:g}", sum(with_it) <= most * sum(without))
    return Figure(name, "ms", with_it, "no Mulligan", without, target, met, averaged=True)
