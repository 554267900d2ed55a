"""Detects a hang by a timeout. The agent cannot see the GPU in this mode, so a slow step looks the same."""

import math
import os
import time
from collections.abc import Collection

from mulligan.host import processes
from mulligan.user.agent.connections import Connection
from mulligan.user.agent.ranks import Ranks

FIRST_STEP_TIMEOUTS = 10
"""For the load and the first step after each start, which compiles kernels and connects to its peers."""


class Hangs:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._start, self._limit = 0.0, math.inf
        self._allowed: dict[int, float] = {}
        self._stopped_since: dict[Connection, float] = {}
        self._last_check = time.monotonic()

    def begin_step(self, is_first: bool) -> None:
        self._start, self._limit = time.monotonic(), self._timeout * (FIRST_STEP_TIMEOUTS if is_first else 1)
        self._allowed = {}

    def pause(self) -> None:
        self._limit = math.inf

    def allow(self, rank: int, seconds: float) -> None:
        self._allowed[rank] = self._allowed.get(rank, 0.0) + max(seconds, 0.0)

    def check(self, ranks: Ranks, connections: Collection[Connection]) -> tuple[list[int], str] | None:
        """The ranks that hang, and the evidence."""
        now = time.monotonic()
        gap, self._last_check = now - self._last_check, now
        # Ctrl-Z stops `mulligan run` too, and a scheduler that freezes the job stops this process.
        if gap > max(self._timeout / 2, 1.0) or processes.is_stopped(os.getppid()):
            self._start += gap
            self._stopped_since = {}
            return None
        self._stopped_since = {
            each: self._stopped_since.get(each, now) for each in connections if processes.is_stopped(each.pid)
        }
        stopped = sorted({each.rank for each in self._stopped_since if each.rank is not None})
        is_overdue = now - self._start > self._limit + max(self._allowed.values(), default=0.0)
        if stopped and (is_overdue or now - min(self._stopped_since.values()) > self._timeout):
            return stopped, "its process is stopped"
        if is_overdue:
            late = [number for number, rank in sorted(ranks.items()) if not (rank.waiting or rank.has_left)]
            return late, f"the step has not ended in {now - self._start:.0f} s"
        return None
