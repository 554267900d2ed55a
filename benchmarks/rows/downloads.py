"""How fast 1 GB comes back from the GPU, as each of four types."""

import statistics
from collections.abc import Iterator
from typing import Any

from benchmarks.figures import Figure, ratio
from benchmarks.stand import Stand, script

_LEAST = 0.7


def _report(stand: Stand, protected: bool, size: int, where: str) -> dict[str, Any]:
    # A driver copies to pageable memory with the CPU, and the timed mode leaves that work out.
    timed = where == "pinned"
    with stand.start(script("downloading", size, where), [] if protected else None, timed=timed) as job:
        (report,) = job.reports()
    return report


def measure(stand: Stand) -> Iterator[Figure]:
    size = stand.size(10**9, 10**7)

    def rate(name: str, ours: list[float], theirs: list[float]) -> Figure:
        ours, theirs = ([size / 1e9 / seconds for seconds in each] for each in (ours, theirs))
        title, met = f"download of {size / 1e9:g} GB {name}", ratio(ours, theirs) >= _LEAST
        return Figure(title, "GB/s", ours, "no Mulligan", theirs, f"at least {_LEAST}", met)

    ours, theirs = (_report(stand, protected, size, "pinned") for protected in (True, False))
    yield rate("to pinned memory", ours["existing"], theirs["existing"])
    with_it, without = ([1000 * seconds for seconds in each["other"]] for each in (ours, theirs))
    met = statistics.median(ours["other"]) < statistics.median(theirs["existing"]) / 10
    target = "under a tenth of the download"
    yield Figure(
        "a read-back on another stream meanwhile", "ms", with_it, "no Mulligan", without, target, met
    )

    ours, theirs = (_report(stand, protected, size, "pageable") for protected in (True, False))
    yield rate("by cpu()", ours["new"], theirs["new"])
    yield rate("to pageable memory that has its pages", ours["existing"], theirs["existing"])
