"""How soon collectives are queued, which bounds how many a step can have before the device waits."""

from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.stand import Stand, script

_KERNELS = 10  # about half a transformer's layer, which has one all-reduce under tensor parallelism


def measure(stand: Stand) -> Iterator[Figure]:
    if not stand.has(2):
        return
    command, reports = (
        script("collectives", stand.size(60, 3), _KERNELS, ranks=2),
        list[dict[str, list[float]]](),
    )
    for flags in (list[object](), None):
        with stand.start(command, flags, 2, timed=True) as job:
            reports += job.reports()
    for key, name in (("alone", "an all-reduce"), ("among kernels", f"an all-reduce and {_KERNELS} kernels")):
        ours, theirs = ([1e6 * seconds for seconds in report[key]] for report in reports)
        yield Figure(f"time to queue {name}", "us", ours, "no Mulligan", theirs)
