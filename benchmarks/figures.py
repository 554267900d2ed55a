"""What a benchmark reports: two sets of samples from one run, and how they should compare."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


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
    averaged: bool = False
    """By the mean, where a median would hide a cost that comes only now and then."""

    def center(self, samples: Sequence[float]) -> float:
        return statistics.fmean(samples) if self.averaged else statistics.median(samples)

    def spread(self, samples: Sequence[float]) -> str:
        center, low, high = map(_number, (self.center(samples), min(samples), max(samples)))
        return f"{center} {self.unit}".strip() + ("" if low == high else f" ({low} to {high})")

    @property
    def ratio(self) -> float | None:
        base = self.center(self.theirs) if self.theirs else 0
        return self.center(self.ours) / base if base else None


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.median(ours) / statistics.median(theirs)
