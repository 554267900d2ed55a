"""Whether time and memory grow faster than the work, at ten times the state, the calls and the tensors."""

from collections.abc import Iterator, Mapping

from benchmarks.figures import Figure, ratio
from benchmarks.stand import Stand, script

_BASES = (("--state", 10**8, "state"), ("--tiny", 2000, "calls"), ("--tensors", 2000, "live tensors"))


def _costs(stand: Stand, sizes: Mapping[str, int]) -> dict[tuple[str, str], list[float]]:
    """Steps are timed with kernels that take no time, so that nothing of Mulligan's hides behind them."""
    ranks, pauses = 2 if stand.has(2) else 1, (4, 5, 6)[: stand.size(3, 1)]
    flags = [word for pair in {"--state": 10**6, "--seconds": 0, **sizes}.items() for word in pair]
    last = stand.size(30, 6)
    command = script("training", *flags, "--steps", last, "--pauses", 4, last, ranks=ranks)
    with stand.start(command, ["--no-validate"], ranks, timed=True) as job:
        for report in job.reports():
            job.check_protection()
            steps, memory = [1000 * each for each in report["seconds"]], job.own_memory() / 1e6
            job.go_on()
    recoveries = []
    command = script("training", *flags, "--steps", pauses[-1], "--pauses", *pauses, ranks=ranks)
    with stand.start(command, [], ranks) as job:
        for _ in job.reports():
            job.await_standby()
            recoveries.append(1000 * job.kill_proxy(0)["seconds"])
            job.go_on()
    return {("step", "ms"): steps, ("recovery", "ms"): recoveries, ("memory", "MB"): [memory]}


def measure(stand: Stand) -> Iterator[Figure]:
    for flag, base, what in _BASES[: stand.size(3, 1)]:
        base //= stand.size(1, 100)
        small, large = (_costs(stand, {flag: size}) for size in (base, 10 * base))
        for (name, unit), theirs in small.items():
            ours = large[name, unit]
            title, beside = f"{name} at ten times the {what}", f"{base:,}" + " bytes" * (flag == "--state")
            yield Figure(title, unit, ours, beside, theirs, "at most 10", ratio(ours, theirs) <= 10)
