"""Detects that this process was stopped, as by a scheduler, so that other nodes are not taken for lost."""

import asyncio
import time

# Shares of --node-timeout. The grace period ends before a spare is given a silent node's rank.
_PAUSE, _GRACE = 1 / 4, 1 / 8


class PauseDetector:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._looked_at = time.monotonic()
        self._awake_at = 0.0

    async def tick(self, seconds: float) -> float:
        """Sleeps, and returns the time."""
        await asyncio.sleep(seconds)
        now = time.monotonic()
        if now - self._looked_at > seconds + _PAUSE * self._timeout:
            self._awake_at = now + _GRACE * self._timeout
        self._looked_at = now
        return now

    @property
    def is_waking(self) -> bool:
        """Whether a pause ended so shortly before the last tick that no heartbeat can have arrived."""
        return self._looked_at < self._awake_at
