"""How fast a checkpoint is written, beside a plain write, and how much a second one writes."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure, ratio
from benchmarks.stand import Failed, Stand, script
from mulligan.host import threads
from mulligan.host.memory import MIB
from mulligan.job.journal import Entry

_BLOCK_BYTES = 4 * MIB
_CHECKPOINT_SECONDS = 300


def _plain_write(folder: Path, size: int) -> float:
    """In GB/s: as many threads as a checkpoint has, each writes a file and syncs it."""
    paths, block = [folder / f"plain-{each}" for each in range(threads.count())], os.urandom(_BLOCK_BYTES)
    blocks = max(size // len(paths) // _BLOCK_BYTES, 1)

    def write(path: Path) -> None:
        with open(path, "wb") as file:
            file.writelines([block] * blocks)
            file.flush()
            os.fsync(file.fileno())

    start = time.monotonic()
    threads.in_parallel(write, paths)
    seconds = time.monotonic() - start
    for path in paths:
        path.unlink()
    return len(paths) * blocks * _BLOCK_BYTES / seconds / 1e9


def _checkpoints(stand: Stand, way: str, size: int, every: int, count: int) -> Iterator[tuple[Entry, int]]:
    """Each with the bytes of the weights that have changed since the last. The job waits meanwhile."""
    flags = "--checkpoint-every", every, "--no-validate"
    with stand.start(script("changing", way, stand.size(size, 10**7), every), flags) as job:
        for number, report in zip(range(1, count + 1), job.reports(), strict=False):
            deadline = time.monotonic() + _CHECKPOINT_SECONDS
            while len(taken := job.events("checkpoint")) < number and time.monotonic() < deadline:
                time.sleep(0.1)
            if not taken or taken[-1]["step"] != number * every or taken[-1]["device_only"]:
                raise Failed(f"checkpoint {number} is not of the whole job:\n{job.said()[-2000:]}")
            yield taken[-1], report["changed"]
            if number < count:
                job.go_on()


def _rates(stand: Stand) -> Iterator[Figure]:
    written, whole, plain = [], [], []
    for entry, _ in _checkpoints(stand, "all", 10**9, 1, stand.size(3, 1)):
        written.append(entry["new_bytes"] / entry["write_seconds"] / 1e9)
        whole.append(entry["new_bytes"] / entry["seconds"] / 1e9)
        plain.append(_plain_write(Path(entry["path"]).parent, entry["new_bytes"]))
    beside, is_met = "a plain parallel write", ratio(written, plain) >= 0.7
    yield Figure("writing a checkpoint", "GB/s", written, beside, plain, "at least 0.7", is_met)
    yield Figure("the same, with its snapshot and dump", "GB/s", whole, beside, plain)


def _sizes(stand: Stand) -> Iterator[Figure]:
    for way, name in (("frozen", "95% of the weights frozen"), ("embedding", "1% of an embedding's rows")):
        (first, _), (second, changed) = _checkpoints(stand, way, 2 * 10**8, 10, 2)
        ours, theirs = [second["device_bytes"] / 1e6], [changed / 1e6]
        is_met = ratio(ours, theirs) <= 1.2
        yield Figure(f"second checkpoint, {name}", "MB", ours, "what changed", theirs, "at most 1.2", is_met)
        yield Figure(
            "the same, with its processes",
            "MB",
            [second["new_bytes"] / 1e6],
            "the first",
            [first["new_bytes"] / 1e6],
        )


def measure(stand: Stand) -> Iterator[Figure]:
    yield from _rates(stand)
    yield from _sizes(stand)
