"""How far a replay's answers may differ from those that the script was given, and what follows if they do."""

import enum
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from mulligan.protocol.messages import Change, Leeway, Report, Restore
from mulligan.protocol.trainer import Trainer

_TRIES_WITH_DECISIONS = 2  # kernels that vary may come out right the second time
# A kernel that seldom varies makes short replays agree by chance.
_AGREEING_STEPS, _FEWEST_AGREEING, _MOST_AGREEING = 64, 2, 16


class Next(enum.Enum):
    AGAIN = enum.auto()
    SNAPSHOT = enum.auto()
    """The just-in-time point may have lacked something."""
    VARYING = enum.auto()
    """Again, and from now on the job's kernels count as nondeterministic."""
    MISFIT = enum.auto()
    """No replay is left to try."""
    INEXACT = enum.auto()
    """Nor is one: the replays agree with each other, and not with the first run."""


class Replays:
    """Those of one recovery."""

    def __init__(self) -> None:
        self._orders: dict[Trainer, Restore] = {}
        self._tries = 0
        self._seen: dict[Trainer, Change] = {}
        """By a job that must replay exactly, from its snapshot."""
        self._agreeing: Counter[Trainer] = Counter()

    def orders(
        self,
        restores: Mapping[int, Restore],
        reports: Mapping[Trainer, Report],
        is_exact: bool,
        suspect_steps: Collection[int],
    ) -> Mapping[Trainer, Restore]:
        is_amending = bool(suspect_steps)
        # The last try takes even the suspect decisions: the run that made them may have been sound.
        suspect = min(suspect_steps, default=None) if self._tries < _TRIES_WITH_DECISIONS else None

        def leeway(member: Trainer) -> Leeway:
            if not is_exact:
                return "put_back" if self._tries else "floats"
            # The first rank to report a change ends the replay, so it has to be one that can compare.
            return "counts" if is_amending or (self._seen and member not in self._seen) else "none"

        lines = frozenset.intersection(*(each.kept_lines for each in reports.values()))
        self._orders = {
            each: replace(
                restores[each.number],
                amending=is_amending,
                leeway=leeway(each),
                common_lines=lines,
                first_suspect_step=suspect,
            )
            for each in reports
        }
        return self._orders

    def after(self, trainer: Trainer, change: Change, suspect_steps: Collection[int]) -> Next:
        """In `suspect_steps`, the first run may have been corrupted."""
        order = self._orders.get(trainer)
        if order is None or order.leeway in ("floats", "put_back"):
            self._tries += 1
            return Next.AGAIN if self._tries <= _TRIES_WITH_DECISIONS else Next.MISFIT
        if suspect_steps:
            return Next.VARYING if change.step < min(suspect_steps) else Next.MISFIT
        if not order.from_snapshot:
            return Next.SNAPSHOT
        if self._seen.setdefault(trainer, change) != change:
            return Next.VARYING
        self._agreeing[trainer] += 1
        steps = max(trainer.shared.step - order.point.step, 1)
        needed = min(max(_AGREEING_STEPS // steps, _FEWEST_AGREEING), _MOST_AGREEING)
        is_sure = self._agreeing[trainer] >= needed or self._agreeing.total() >= 2 * _MOST_AGREEING
        return Next.INEXACT if is_sure else Next.AGAIN
