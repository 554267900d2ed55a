"""Brings the ranks to rest at a fresh snapshot, for a checkpoint or a move."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Sequence

from mulligan import messages
from mulligan.referee.trainer import Trainer

# How long to wait for an optimizer step, as bounds on twice the last one's time; then, for any cut.
_STEP_SECONDS = 0.5, 10.0
_CUT_SECONDS = 5.0
_POLL_SECONDS = 0.005


class Halts:
    def __init__(self) -> None:
        self.on_step: Callable[[Trainer, int], None] = lambda trainer, step: None
        """Called as a rank arrives at an optimizer step, so that a halt can begin right there."""
        self.is_hurried = False
        """Whether any cut will do."""
        self._demands = 0
        self._ordered: set[Trainer] = set()
        self._held: set[Trainer] = set()

    @contextlib.contextmanager
    def demand(self) -> Iterator[None]:
        """Meanwhile, every group that meets takes a snapshot and stays there."""
        self._demands += 1
        try:
            yield
        finally:
            self._demands -= 1
            self._release()

    async def reach(self, trainers: Callable[[], Collection[Trainer]]) -> None:
        """Within a demand. Gives up on ranks that do not come: their older snapshot and log still serve."""
        start = time.monotonic()
        try:
            while absent := [each for each in trainers() if each not in self._held and each.alive]:
                step = max(each.protection.step_seconds for each in absent)
                late = time.monotonic() - start - min(max(2 * step, _STEP_SECONDS[0]), _STEP_SECONDS[1])
                if late > _CUT_SECONDS and self._ordered.isdisjoint(absent):
                    return
                self.is_hurried = late > 0
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self.is_hurried = False

    @property
    def is_demanded(self) -> bool:
        return self._demands > 0

    def holds(self, trainer: Trainer) -> bool:
        return trainer in self._held or trainer in self._ordered

    def ordered(self, group: Sequence[Trainer]) -> None:
        self._ordered.update(group)

    def saved(self, group: Sequence[Trainer]) -> None:
        self._held.update(self._ordered.intersection(group))
        self._ordered.difference_update(group)
        self._release()

    def freeze(self, group: Sequence[Trainer]) -> None:
        self._ordered.difference_update(group)
        self._held.difference_update(group)

    def _release(self) -> None:
        while self._held and not self._demands:
            self._held.pop().send(messages.Proceed())
