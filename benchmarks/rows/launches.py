"""A job that is bound by its launches."""

from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.stand import Stand
from benchmarks.stepping import steady, step_time

_KERNELS = 5000


def measure(stand: Stand) -> Iterator[Figure]:
    flags = "--state", 1e5, "--layers", 2, "--seconds", 0, "--tiny", _KERNELS
    ours, theirs = (steady(stand, protected, 270, flags)["seconds"] for protected in (True, False))
    yield step_time(f"step of {_KERNELS:,} tiny kernels", ours, theirs, 1)
