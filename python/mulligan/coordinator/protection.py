"""Says when the job is not protected, or stops it under --require-protection."""

import asyncio
from collections.abc import Callable, Iterable

from mulligan.coordinator import status
from mulligan.coordinator.state import JobState
from mulligan.errors import MulliganError, say
from mulligan.protocol.trainer import Trainer

_POLL_SECONDS = 0.5


class Protection:
    def __init__(self, job: JobState, is_recovering: Callable[[], bool]) -> None:
        self._job, self._is_recovering = job, is_recovering
        self._is_required = job.settings.require_protection

    async def watch(self, is_ending: Callable[[], bool]) -> None:
        """For the time between updates."""
        while self._is_required and not is_ending():
            self.check(self._job.ranks)
            await asyncio.sleep(_POLL_SECONDS)

    def check(self, trainers: Iterable[Trainer]) -> None:
        if self._is_required and not self._is_recovering():
            for trainer in trainers:
                if trainer.alive and (reason := status.lapse_of(trainer, self._job.ranks.group_of(trainer))):
                    self.on_lapse(f"{trainer.name} could not be recovered", reason)

    def on_lapse(self, what: str, reason: str) -> None:
        if self._is_required:
            self._job.stop(MulliganError(f"stopped by --require-protection: {what}: {reason}"))
        else:
            say(f"{what}: {reason}")
