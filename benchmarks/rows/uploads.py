"""A large batch from pinned memory at every step."""

import statistics
import time
from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.stand import Stand
from benchmarks.stepping import steady, step_time

_MOST = 1.03


def _copy_seconds(size: int) -> float:
    source, target = bytes(size), bytearray(size)
    times = []
    for _ in range(3):
        start = time.thread_time()
        memoryview(target)[:] = source
        times.append(time.thread_time() - start)
    return min(times)


def measure(stand: Stand) -> Iterator[Figure]:
    size = stand.size(150, 30) * 10**6
    name, flags = f"{size // 10**6} MB of pinned input", ("--state", 1e8, "--input", size)
    ours, theirs = steady(stand, True, 108, flags), steady(stand, False, 27, flags)
    with_it, without = ([1000 * each for each in report["uploads"]] for report in (ours, theirs))
    copy = 1000 * _copy_seconds(size)
    target, met = f"no copy, which takes {copy:.2g} ms", statistics.median(with_it) < copy / 4
    yield Figure(f"trainer's CPU time for {name}", "ms", with_it, "no Mulligan", without, target, met)
    yield step_time(f"step with {name}, 1 GPU", ours["seconds"], theirs["seconds"], _MOST)
    if stand.has(2):
        ours, theirs = steady(stand, True, 108, flags, 2), steady(stand, False, 27, flags, 2)
        yield step_time(f"step with {name}, 2 GPUs", ours["seconds"], theirs["seconds"], _MOST)
