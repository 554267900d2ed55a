"""The stall of one snapshot, beside torch.save and DCP's async_save of the same state without Mulligan."""

from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.stand import Failed, Stand, script

_EVERY = 4
_WARM_UP = 2  # saves that are not counted: they meet pages that have never been touched


def _stalls(stand: Stand, way: str, size: int) -> list[float]:
    saves = [_EVERY * (_WARM_UP + 1 + count) for count in range(1 if stand.quick else 4)]
    command = script("saving", way, size, _EVERY, saves[-1] + _EVERY - 1)
    stalls = {}
    with stand.start(command, ["--snapshot-every", _EVERY] if way == "mulligan" else None) as job:
        for report in job.reports():
            if way != "mulligan":
                stalls[report["step"]] = report["saving"]
            elif report["step"] % _EVERY == 2 and report["step"] > _EVERY:
                (rank,) = job.ranks()
                if rank["snapshot_copied_bytes"] < 0.95 * size:
                    raise Failed("a snapshot left out state that had changed")
                stalls[rank["snapshot_step"]] = rank["snapshot_stall_seconds"]
            job.go_on()
    return [1000 * stalls[save] for save in saves]


def measure(stand: Stand) -> Iterator[Figure]:
    for size in (10**7,) if stand.quick else (10**8, 10**9):
        ours = _stalls(stand, "mulligan", size)
        for way in ("torch.save", "async_save"):
            yield Figure(f"stall of saving {size / 1e9:g} GB", "ms", ours, way, _stalls(stand, way, size))
