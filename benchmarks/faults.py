"""Runs a job that trains for ever, in one of its ways, and strikes it."""

import importlib.util
import itertools
import os
import signal
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.stand import Failed, Stand, script

_WARM_UP = 15  # steps of every rank, before the first fault and after each


class Way(NamedTuple):
    title: str
    name: str
    flags: Sequence[object] = ()
    package: str = "torch"

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


MULLIGAN = Way("Mulligan", "mulligan")


class Workload(NamedTuple):
    script: str = "failing"
    flags: Sequence[object] = ()
    ranks: int = 2
    is_timed: bool = False


class Step(NamedTuple):
    rank: int
    step: int
    pid: int
    time: float


def strike(stand: Stand, workload: Workload, way: Way, faults: int, seconds: float) -> list[list[Step]]:
    """A fault, and then steps for so many seconds and until all ranks train. Each period is one list.

    It begins with each rank's last step before its fault. Rank 1 is the one that fails.
    """
    restarts = ("--max-restarts", faults) if way.name == "torchrun" else ()
    ranks = 1 if way.name == "torchft" else workload.ranks
    command = script(workload.script, way.name, *workload.flags, *way.flags, ranks=ranks, torchrun=restarts)
    flags = ["--no-validate"] * workload.is_timed  # in the timed mode it can fail by chance
    with stand.start(command, flags if way is MULLIGAN else None, workload.ranks, workload.is_timed) as job:
        steps = (Step(**report) for report in job.reports())
        periods = [_until_calm(steps, [], stand.size(3, 0), workload.ranks)]
        for _ in range(faults):
            latest = list({step.rank: step for step in periods[-1]}.values())
            victims = (
                job.ranks() if way is MULLIGAN else [{"rank": s.rank, "proxy_pid": s.pid} for s in latest]
            )
            pid = next(each["proxy_pid"] for each in victims if each["rank"] == 1)
            time.sleep(usual(periods[0]) * (len(periods) * 0.38 % 1))  # at any moment of a step
            os.kill(pid, signal.SIGUSR1 if way.name == "in_process_restart" else signal.SIGKILL)
            periods.append(_until_calm(steps, latest, seconds, workload.ranks))
        if way is MULLIGAN and len(job.events("recovered")) != faults:
            raise Failed(f"{faults} faults gave {len(job.events('recovered'))} recoveries")
    return periods[1:]


def _until_calm(steps: Iterator[Step], period: list[Step], seconds: float, ranks: int) -> list[Step]:
    end, counts = time.monotonic() + seconds, [0] * ranks
    for step in steps:
        period.append(step)
        counts[step.rank] += 1
        if min(counts) >= _WARM_UP and step.time > end:
            return period
    raise Failed("a job ended by itself")


def _gaps(period: Sequence[Step], rank: int) -> list[float]:
    return [
        later - earlier for earlier, later in itertools.pairwise(s.time for s in period if s.rank == rank)
    ]


def usual(period: Sequence[Step]) -> float:
    return statistics.median(_gaps(period, 1))


def stall(period: Sequence[Step], rank: int) -> float:
    """By how much the rank's longest step was longer than usual."""
    return max(_gaps(period, rank)) - usual(period)


def goodput(period: Sequence[Step], step_seconds: float) -> float:
    """The share of the time that went into steps that count, each of this length."""
    shares = []
    for rank in (0, 1):
        first, *rest = (step for step in period if step.rank == rank)
        new = {step.step for step in rest if step.step > first.step}
        shares.append(len(new) * step_seconds / (rest[-1].time - first.time))
    return statistics.fmean(shares)
