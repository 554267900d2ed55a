"""The share of the time that goes into useful steps, with a fault every minute."""

import statistics
from collections.abc import Iterator, Sequence

from benchmarks import faults
from benchmarks.faults import Step, Way, Workload
from benchmarks.figures import Figure
from benchmarks.stand import Stand

_SECONDS = 60
_TORCHRUN = Way("torchrun, with asynchronous checkpoints", "torchrun", ["--faults-every", _SECONDS])
_TORCHFT = Way("torchft, tuned", "torchft", ["--tuned"], "torchft")
# torchft needs a replica. The host's pause in each step leaves the cores some room.
_REPLICATED = Workload("failing", ("--pause", 0.07))


def _periods(stand: Stand, workload: Workload, way: Way, count: int) -> list[list[Step]]:
    return faults.strike(stand, workload, way, stand.size(count, 1), stand.size(_SECONDS, 0))


def _goodputs(periods: Sequence[Sequence[Step]], step: float = 0) -> list[float]:
    return [100 * faults.goodput(each, step or faults.usual(each)) for each in periods]


def _figure(name: str, ours: list[float], peer: Way, theirs: list[float]) -> Figure:
    met = statistics.fmean(ours) >= max(95, statistics.fmean(theirs))
    return Figure(name, "%", ours, peer.title, theirs, "95%, and ahead", met, averaged=True)


def measure(stand: Stand) -> Iterator[Figure]:
    if not stand.has(2):
        return
    sizes = "--state", stand.size(5 * 10**8, 10**6), "--seconds", stand.size(500, 20) / 1000
    sharded = Workload("sharded", ("--layout", "fsdp", *sizes), is_timed=True)
    ours, theirs = (_periods(stand, sharded, way, 3) for way in (faults.MULLIGAN, _TORCHRUN))
    step = faults.usual(theirs[-1])  # with neither Mulligan nor a save, so that what they add is lost time
    yield _figure("goodput under FSDP", _goodputs(ours, step), _TORCHRUN, _goodputs(theirs, step))
    if stand.quick:
        return
    name, replicated = "goodput under DDP", _goodputs(_periods(stand, _REPLICATED, faults.MULLIGAN, 2))
    if _TORCHFT.is_installed:
        yield _figure(name, replicated, _TORCHFT, _goodputs(_periods(stand, _REPLICATED, _TORCHFT, 2)))
    else:
        yield Figure(name, "%", replicated, f"{_TORCHFT.title} is not installed", [], averaged=True)
