"""What to try next when a fault returns: communicators, the proxy, another GPU or node, and last a save.

A fault has returned if it strikes before the device has finished the work that the last one interrupted.
No I/O.
"""

import enum
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from mulligan.coordinator.recovery.attribution import RankFailure
from mulligan.faults import FaultKind
from mulligan.protocol.trainer import Trainer

_LONGEST_PAUSE_SECONDS = 60.0
_FIRST_PAUSE = 1 / 120  # of the longest


class Remedy(enum.Enum):
    COMMUNICATORS = "communicators"
    PROXY = "proxy"
    """NCCL lists the ports once in a process, and never forgets a card's fatal error."""
    NODE_PROXIES = "node_proxies"
    """A card serves several ranks, and only the first to fail is heard."""
    MOVE = "move"
    SAVE = "save"


# By how often the fault has returned. Between these, the ranks get new proxies again. A network fault is
# given time first: most pass by themselves, and ending every proxy of a node may cost the last replica.
_CONTEXT = {3: Remedy.MOVE, 10: Remedy.SAVE}
_HUNG_DEVICE = {2: Remedy.MOVE, 10: Remedy.SAVE}  # before the stall is left to the script
LADDERS: Mapping[FaultKind, Mapping[int, Remedy]] = {
    FaultKind.NCCL: {
        0: Remedy.COMMUNICATORS,
        **dict.fromkeys((4, 7, 9), Remedy.NODE_PROXIES),
        **dict.fromkeys((6, 8), Remedy.MOVE),
        10: Remedy.SAVE,
    },
    FaultKind.HANG: {0: Remedy.COMMUNICATORS, 1: Remedy.COMMUNICATORS, 3: Remedy.MOVE, 4: Remedy.SAVE},
}


@dataclass(frozen=True)
class Rung:
    returns: int
    remedy: Remedy
    pause: float
    """Seconds to wait first."""


class Escalation:
    def __init__(self, hang_timeout: float) -> None:
        self._longest_pause = min(hang_timeout, _LONGEST_PAUSE_SECONDS)
        self._interrupted: dict[Trainer, int] = {}
        """How far each rank must get."""
        self._counts: Counter[Trainer | FaultKind] = Counter()
        self._reports: Counter[Trainer] = Counter()
        self._struck: set[Trainer] = set()

    @property
    def hangs(self) -> int:
        return self._counts[FaultKind.HANG]

    def reset(self) -> None:
        for record in (self._interrupted, self._counts, self._reports, self._struck):
            record.clear()

    def forget(self, trainer: Trainer) -> None:
        self._interrupted.pop(trainer, None)
        self._reports.pop(trainer, None)

    def reset_if_past(self) -> bool:
        """Only between recoveries."""
        if is_past := all(trainer.shared.finished >= end for trainer, end in self._interrupted.items()):
            self.reset()
        return is_past

    def note(self, failure: RankFailure) -> None:
        self._interrupted[failure.trainer] = failure.span.stop

    def after_lost_context(self, failure: RankFailure) -> Rung:
        return self._next(failure.trainer, _HUNG_DEVICE if failure.is_stuck else _CONTEXT)

    def after_waiting(self, kind: FaultKind, reporters: Iterable[Trainer]) -> Rung:
        """For a network error or a stall, either of which any rank may be the first to meet."""
        self._reports.update(reporters)
        return self._next(kind, LADDERS[kind])

    def take_suspect(self) -> Trainer:
        """The rank that has reported most, since it was last the suspect."""
        ((trainer, _),) = self._reports.most_common(1)
        del self._reports[trainer]
        return trainer

    def is_strike(self, failure: RankFailure) -> bool:
        """Whether it counts against the GPU. A driver that needs time after a fault is the same fault."""
        kind, trainer = failure.kind, failure.trainer
        if failure.blameless or failure.script_error or not (kind and kind.counts_against_gpu):
            return False
        is_strike = kind is not FaultKind.DRIVER or trainer not in self._struck
        self._struck.add(trainer)
        return is_strike

    def _next(self, key: Trainer | FaultKind, ladder: Mapping[int, Remedy]) -> Rung:
        returns = self._counts[key]
        self._counts[key] += 1
        remedy = ladder.get(min(returns, max(ladder)), Remedy.PROXY)
        is_paused = returns and remedy is not Remedy.SAVE
        pause = self._longest_pause * min(_FIRST_PAUSE * 2 ** (returns - 1), 1) if is_paused else 0.0
        return Rung(returns, remedy, pause)
