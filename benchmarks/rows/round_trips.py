"""How often a steady step waits for the proxy, beside the waits that PyTorch reports of itself."""

from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.stand import Stand, script

_FIRST, _STEPS = 12, 10  # DDP times its first ten steps, and waits to do so


def measure(stand: Stand) -> Iterator[Figure]:
    for kind in ("GPT", "ResNet", "FSDP") if stand.has(2) else ():
        counts = []
        with stand.start(script("models", kind, _FIRST, _FIRST + _STEPS, ranks=2), [], 2, timed=True) as job:
            for report in job.reports():
                first = next(rank for rank in job.ranks() if rank["rank"] == 0)
                counts.append((first["round_trips"], report["waits"]))
                job.go_on()
        ours, own = ((late - early) / _STEPS for early, late in zip(*counts, strict=True))
        yield Figure(
            f"round trips in a step, {kind}", "", [ours], "its own waits", [own], "no more", ours <= own
        )
