"""Ranks that wait to let weights, or results of them, leave their GPUs, and when each can be judged."""

import time
from collections.abc import Iterator, Sequence

from mulligan.coordinator.ranks import Numbers
from mulligan.coordinator.sdc.checksum_history import ChecksumHistory, Marks
from mulligan.protocol.messages import Mark, WeightsRead
from mulligan.protocol.trainer import Trainer

_PATIENCE_SECONDS = 2.0  # for the other ranks' marks, which may never come
_SHORT_PATIENCE_SECONDS = 0.25  # if the change is most likely the hardware's, and so on no other rank


class HeldReads:
    def __init__(self, history: ChecksumHistory) -> None:
        self._history = history
        self._waiting: dict[Trainer, tuple[WeightsRead, float]] = {}

    def add(self, trainer: Trainer, export: WeightsRead) -> None:
        patience = _SHORT_PATIENCE_SECONDS if export.mark.unexplained else _PATIENCE_SECONDS
        self._waiting[trainer] = export, time.monotonic() + patience + 2 * trainer.host.lag

    def withdraw(self, trainer: Trainer) -> None:
        self._waiting.pop(trainer, None)

    def take_ready(self, group: Sequence[Trainer]) -> Iterator[tuple[Trainer, WeightsRead, Marks]]:
        """Each with the marks to examine: its own, and those of ranks on which the same blocks changed."""
        for member in group if self._waiting else ():
            if member not in self._waiting:
                continue
            export, deadline = self._waiting[member]
            marks = {member.number: export.mark} | self._alike(member, export.mark, group)
            # A script that writes its weights does so on every rank, as a rule, and that needs no replay.
            is_alone = len(marks) == 1 < len(group)
            awaits_others = is_alone and self._history.odd_writes(member.number, export.mark)
            if time.monotonic() > deadline or (self._is_compared(member, group) and not awaits_others):
                del self._waiting[member]
                yield member, export, marks

    def _alike(self, trainer: Trainer, mark: Mark, group: Sequence[Trainer]) -> dict[int, Mark]:
        changed = set(mark.changed)
        others = (member.number for member in group if changed and member is not trainer)
        marks = {number: self._history.marks[number].get(mark.step) for number in others}
        return {n: each for n, each in marks.items() if each and changed.intersection(each.changed)}

    def _is_compared(self, trainer: Trainer, group: Sequence[Trainer]) -> bool:
        """Its last update with the others', if they took it together."""
        step = trainer.shared.step - 1
        if trainer.updates.joint_step != step + 1 or step not in self._history.marks[trainer.number]:
            return True
        return self._history.finished(step, Numbers(group)) is not None
