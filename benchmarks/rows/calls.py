"""What one call costs the trainer."""

import statistics
from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.stand import Stand, script

_CALLS = (("launch", "queued launch with 256 bytes of arguments", 80), ("answer", "call answered locally", 5))


def measure(stand: Stand) -> Iterator[Figure]:
    with stand.start(script("calls", stand.size(102, 4)), [], timed=True) as job:
        reports = list(job.reports())[2:]
    appends = [report["append"] for report in reports]
    for key, name, most in _CALLS:
        ours = [report[key] for report in reports]
        yield Figure(
            name, "ns", ours, "bare ring append", appends, f"{most} ns", statistics.median(ours) <= most
        )
