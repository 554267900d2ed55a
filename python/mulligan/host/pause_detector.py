"""Tells a peer's silence from our own absence, as when a scheduler has stopped the whole job for a while."""

import asyncio
import time

# Shares of --node-timeout. The grace is within the margin after which a silent node's seat is given away.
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
        """As of the last tick: the others have had no time to be heard."""
        return self._looked_at < self._awake_at
