"""The time to the end of the first step, and the CPU time of a job that waits."""

import statistics
import time
from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.stand import Stand, script

_TINY = "--state", 1e5, "--layers", 2, "--seconds", 0


def _start_up(stand: Stand, protected: bool, ranks: int) -> float:
    start, command = time.monotonic(), script("training", "--steps", 1, *_TINY, "--pauses", 1, ranks=ranks)
    with stand.start(command, [] if protected else None, ranks, timed=True) as job:
        next(job.reports())
        return time.monotonic() - start


def _idle(stand: Stand, protected: bool, ranks: int) -> list[float]:
    command, shares = script("training", "--steps", 3, *_TINY, "--pauses", 3, ranks=ranks), []
    with stand.start(command, [] if protected else None, ranks, timed=True) as job:
        next(job.reports())
        for _ in range(stand.size(6, 2)):
            start, used = time.monotonic(), job.cpu_seconds()
            time.sleep(stand.size(30, 1) / 10)
            shares.append(100 * (job.cpu_seconds() - used) / (time.monotonic() - start))
    return shares[1:]


def measure(stand: Stand) -> Iterator[Figure]:
    ranks = 2 if stand.has(2) else 1
    pairs = [
        [_start_up(stand, protected, ranks) for protected in (True, False)] for _ in range(stand.size(5, 1))
    ]
    ours, theirs = ([pair[side] for pair in pairs] for side in (0, 1))
    added = statistics.median(ours) - statistics.median(theirs)
    yield Figure("start-up and first step", "s", ours, "no Mulligan", theirs, "at most 1 s more", added <= 1)
    ours, theirs = _idle(stand, True, ranks), _idle(stand, False, ranks)
    met = statistics.median(ours) < 1
    yield Figure("CPU of an idle job", "% of a core", ours, "no Mulligan", theirs, "under 1%", met)
