"""The share of five minutes that goes into useful steps, with a fault every 30 seconds."""

import statistics
from collections.abc import Iterator

from benchmarks import faults
from benchmarks.faults import Way
from benchmarks.figures import Figure
from benchmarks.stand import Stand

_SECONDS = 30
_PAUSE = 0.07  # of the host in each step, which leaves the cores some room
_PEERS = (
    Way("torchrun at its best checkpoint interval", "torchrun", ["--faults-every", _SECONDS]),
    Way("torchft, tuned", "torchft", ["--tuned"], "torchft"),
)


def _goodputs(stand: Stand, way: Way) -> list[float]:
    periods = faults.strike(stand, way, stand.size(10, 1), stand.size(_SECONDS, 0), _PAUSE)
    return [100 * faults.goodput(period) for period in periods]


def measure(stand: Stand) -> Iterator[Figure]:
    if not stand.has(2):
        return
    ours = _goodputs(stand, faults.MULLIGAN)
    for way in _PEERS[: stand.size(2, 1)]:
        if way.is_installed:
            theirs = _goodputs(stand, way)
            met = statistics.fmean(ours) >= max(97, statistics.fmean(theirs))
            yield Figure("goodput", "%", ours, way.title, theirs, "97%, and ahead", met, averaged=True)
        else:
            yield Figure("goodput", "%", ours, f"{way.title} is not installed", [], averaged=True)
