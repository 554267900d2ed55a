"""The stall that a script sees from one fault, beside restarts that have nothing to load."""

from collections.abc import Iterator

from benchmarks import faults
from benchmarks.faults import Way, Workload
from benchmarks.figures import Figure, ratio
from benchmarks.stand import Stand

_SECONDS = 8  # between faults, so that whatever follows a recovery is over
_IN_PROCESS = "NVIDIA's in-process restart"
_PEERS = (
    Way("torchrun's restart", "torchrun"),
    Way("torchft", "torchft", (), "torchft"),
    Way("torchft, tuned", "torchft", ["--tuned"], "torchft"),
    Way(_IN_PROCESS, "in_process_restart", (), "nvidia_resiliency_ext"),
    Way(f"{_IN_PROCESS}, tuned", "in_process_restart", ["--tuned"], "nvidia_resiliency_ext"),
)


def _stalls(stand: Stand, way: Way, count: int) -> tuple[list[float], list[float]]:
    """Of the rank that failed, and of the other."""
    periods = faults.strike(stand, Workload(), way, stand.size(count, 1), stand.size(_SECONDS, 0))
    return [1000 * faults.stall(each, 1) for each in periods], [
        1000 * faults.stall(each, 0) for each in periods
    ]


def measure(stand: Stand) -> Iterator[Figure]:
    if not stand.has(2):
        return
    ours, our_survivor = _stalls(stand, faults.MULLIGAN, 11)
    for way in _PEERS[: stand.size(len(_PEERS), 1)]:
        if not way.is_installed:
            yield Figure("stall from a fault", "ms", ours, f"{way.title} is not installed", [])
            continue
        theirs, survivor = _stalls(stand, way, 5)
        yield Figure(
            "stall from a fault", "ms", ours, way.title, theirs, "at most 0.1", ratio(ours, theirs) <= 0.1
        )
        if way.name == "torchft":
            yield Figure("stall of the rank that did not fail", "ms", our_survivor, way.title, survivor)
