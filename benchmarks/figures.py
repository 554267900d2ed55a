"""What a benchmark reports: two sets of samples from one run, and how they should compare."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def spread(samples: Sequence[float], unit: str) -> str:
    """The median, and the range if there is one."""
    median, low, high = map(_number, (statistics.median(samples), min(samples), max(samples)))
    return f"{median} {unit}".strip() + ("" if low == high else f" ({low} to {high})")


@dataclass(frozen=True)
class Figure:
    name: str
    unit: str
    ours: Sequence[float]
    beside: str
    theirs: Sequence[float]
    """Empty if the other side cannot run here. `beside` then says why."""
    target: str = ""
    met: bool | None = None
    """None if there is no target."""

    @property
    def ratio(self) -> float | None:
        base = statistics.median(self.theirs) if self.theirs else 0
        return statistics.median(self.ours) / base if base else None


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.median(ours) / statistics.median(theirs)
