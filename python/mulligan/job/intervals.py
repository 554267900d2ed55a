"""How long to wait between two saves, from what one costs and how often one is needed."""

import math
from collections import deque

BUDGET = 0.005
"""The share of a job's time for snapshots, and again for checkpoints: 1% together."""
EXTRA_BUDGET = 0.0025
"""The share for snapshots that are taken only because they hide."""
_EXTRA_CREDIT_SECONDS = 0.1
SHORTEST_SECONDS = 10.0
"""Between saves that stop the job, however quick the last one was."""
_ASSUMED_SECONDS_BETWEEN_FAILURES = 6 * 3600.0
_FAILURES_REMEMBERED = 4


class Interval:
    """Times are seconds on any one clock."""

    def __init__(self, now: float) -> None:
        self._start = now
        self._failures: deque[float] = deque(maxlen=_FAILURES_REMEMBERED)

    def note_failure(self, now: float) -> None:
        self._failures.append(now)

    def between_failures(self, now: float) -> float:
        """Uses only the last few failures and the time since, so it follows a rising or a falling rate."""
        if len(self._failures) < 2:  # one failure is no rate
            return (_ASSUMED_SECONDS_BETWEEN_FAILURES + now - self._start) / (1 + len(self._failures))
        return (now - self._failures[0]) / (len(self._failures) - 1)

    def seconds(self, cost: float, now: float) -> float:
        """Young and Daly's optimum, unless that would exceed the budget."""
        return max(math.sqrt(2 * cost * self.between_failures(now)) - cost, cost / BUDGET)


class ExtraBudget:
    """Keeps what extra snapshots really cost within their budget. What is not used is saved up."""

    def __init__(self) -> None:
        self._paid_until = -math.inf

    def spend(self, cost: float, now: float) -> float:
        """Returns how long the next must wait."""
        self._paid_until = max(self._paid_until, now - _EXTRA_CREDIT_SECONDS / EXTRA_BUDGET)
        self._paid_until += cost / EXTRA_BUDGET
        return max(self._paid_until - now, 0.0)


def shortest(cost: float) -> float:
    return max(cost / BUDGET, SHORTEST_SECONDS)
