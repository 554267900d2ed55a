"""Ranks that wait to let weights, or results of them, leave their GPUs, and when each can be judged."""

import time
from collections.abc import Iterator

from mulligan.coordinator.ranks import Group
from mulligan.coordinator.sdc.checksum_history import ChecksumHistory, Reports
from mulligan.protocol.messages import ChecksumReport, WeightsRead
from mulligan.protocol.trainer import Trainer

_TIMEOUT_SECONDS = 2.0  # for the other ranks' reports, which may never come
_SHORT_TIMEOUT_SECONDS = 0.25  # if the change is most likely the hardware's, and so on no other rank


class HeldReads:
    def __init__(self, history: ChecksumHistory) -> None:
        self._history = history
        self._waiting: dict[Trainer, tuple[WeightsRead, float]] = {}

    def add(self, trainer: Trainer, read: WeightsRead) -> None:
        timeout = _SHORT_TIMEOUT_SECONDS if read.report.unexplained else _TIMEOUT_SECONDS
        self._waiting[trainer] = read, time.monotonic() + timeout + 2 * trainer.node.lag

    def withdraw(self, trainer: Trainer) -> None:
        self._waiting.pop(trainer, None)

    def take_ready(self, group: Group) -> Iterator[tuple[Trainer, WeightsRead, Reports]]:
        """Each with the reports to examine: its own, and those of ranks on which the same blocks changed."""
        for member in group if self._waiting else ():
            if member not in self._waiting:
                continue
            read, deadline = self._waiting[member]
            reports = {member.number: read.report} | self._alike(member, read.report, group)
            # A script that writes its weights does so on every rank, as a rule, and that needs no replay.
            is_alone = len(reports) == 1 < len(group)
            awaits_others = is_alone and self._history.suspicious_writes(member.number, read.report)
            if time.monotonic() > deadline or (self._is_compared(member, group) and not awaits_others):
                del self._waiting[member]
                yield member, read, reports

    def _alike(self, trainer: Trainer, report: ChecksumReport, group: Group) -> dict[int, ChecksumReport]:
        changed = set(report.changed)
        others = (member.number for member in group if changed and member is not trainer)
        reports = {number: self._history.reports[number].get(report.step) for number in others}
        return {n: each for n, each in reports.items() if each and changed.intersection(each.changed)}

    def _is_compared(self, trainer: Trainer, group: Group) -> bool:
        """Its last update with the others', if they took it together."""
        step = trainer.shared.step - 1
        if trainer.updates.joint_step != step + 1 or step not in self._history.reports[trainer.number]:
            return True
        return self._history.finished(step, group.numbers) is not None
