"""How fast a refill and a snapshot move their bytes, beside the bare transport."""

from collections.abc import Iterator

from benchmarks.figures import Figure, ratio
from benchmarks.stand import Failed, Stand, script

_EVERY = 4
_TENSORS = 320  # 40 layers of two parameters, each with Adam's three


def _bare(stand: Stand, size: int, ranks: int, pieces: int = 1) -> list[float]:
    with stand.start(script("transport", size, pieces, ranks=ranks), None, ranks, timed=True) as job:
        (report,) = job.reports()
    return [size / seconds / 1e9 for seconds in report["seconds"]]


def _refills(stand: Stand, size: int) -> list[float]:
    pauses, rates = range(4, stand.size(9, 5)), []
    flags = "--steps", pauses[-1], "--state", size, "--pauses", *pauses
    with stand.start(script("training", *flags, ranks=2), ["--no-validate"], 2, timed=True) as job:
        for _ in job.reports():
            job.await_standby()
            recovery = job.kill_proxy(1)
            if recovery["source"] != "peer":
                raise Failed(f"a recovery did not use a replica: {recovery}")
            phases = recovery["phases"]  # its communicator is built together with the script's
            rates.append(size / (phases["rebuild"] + phases["refill"]) / 1e9)
            job.go_on()
    return rates


def _snapshots(stand: Stand, size: int) -> list[float]:
    # The first three meet pages that have never been touched.
    pauses, rates = [_EVERY * count + 2 for count in range(4, stand.size(9, 5))], []
    command = script("training", "--steps", pauses[-1], "--state", size, "--pauses", *pauses)
    with stand.start(command, ["--snapshot-every", _EVERY], timed=True) as job:
        for _ in job.reports():
            (rank,) = job.ranks()
            if rank["snapshot_copied_bytes"] < 0.95 * size:
                raise Failed("a snapshot left out state that had changed")
            rates.append(rank["snapshot_copied_bytes"] / rank["snapshot_seconds"] / 1e9)
            job.go_on()
    return rates


def measure(stand: Stand) -> Iterator[Figure]:
    size = stand.size(10**9, 10**7)
    rates = [("snapshot", _snapshots(stand, size), "a copy to pinned memory", _bare(stand, size, 1))]
    if stand.has(2):
        refills = _refills(stand, size)
        rates.append(
            (
                "refill",
                refills,
                f"a new communicator, in as many messages ({_TENSORS})",
                _bare(stand, size, 2, _TENSORS),
            )
        )
        rates.append(("refill", refills, "a new communicator, in one message", _bare(stand, size, 2)))
    for name, ours, beside, theirs in rates:
        met = ratio(ours, theirs) >= 0.5
        yield Figure(f"{name} of {size / 1e9:g} GB", "GB/s", ours, beside, theirs, "at least 0.5", met)
