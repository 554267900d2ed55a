"""Whose fault it is: the hardware's or the script's."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from mulligan.coordinator.steps.stalls import Stalls
from mulligan.coordinator.steps.validation import Validations
from mulligan.errors import say
from mulligan.job.journal import Journal
from mulligan.protocol import orders
from mulligan.protocol.messages import Failed
from mulligan.protocol.trainer import Trainer

# Most telling first: a dead proxy also shows as a network error or a stall on its peers.
_KINDS = ("damage", "lost", "kill", "sticky", "hang", "nccl", "driver", "unproven", "inquiry", "changed")
_NAMES = {"unproven": "a doubt about the last recovery", "damage": "damage to the log"}
CONTEXT_LOST = ("lost", "kill", "sticky", "driver")
_REPLAYS_OF_A_STALL = 3  # the last on new proxies, or on another GPU


@dataclass(frozen=True)
class RankFailure:
    trainer: Trainer
    failed: Failed
    step: int
    span: range = range(0)
    """The positions in its log of the work that had been begun, and was not known to have finished."""
    blameless: bool = False
    """Mulligan caused it, so it says nothing about the script or the GPU."""
    planned: bool = False
    """It is no fault at all: the rank is being moved or resumed."""
    is_stuck: bool = False
    """It did not come back from an abort, so it is the one that hung."""

    @classmethod
    def of(cls, trainer: Trainer, failed: Failed) -> "RankFailure":
        shared = trainer.shared
        # A step is counted from the end of the last update's calls, which the device may still be running.
        is_updating = shared.previous_step_start <= shared.finished < shared.step_start <= shared.dispatched
        span = range(shared.finished, min(shared.dispatched + 1, shared.tail))
        return cls(
            trainer, failed, shared.iteration - is_updating if failed.step is None else failed.step, span
        )

    @property
    def rank_of_kind(self) -> tuple[int, bool]:
        return _KINDS.index(self.failed.kind), not self.is_stuck

    @property
    def has_lost_context(self) -> bool:
        return self.failed.kind in CONTEXT_LOST or self.is_stuck

    @property
    def may_be_a_bug(self) -> bool:
        return bool(self.failed.script_error and self.failed.is_in_work and not self.blameless)

    def __str__(self) -> str:
        if self.planned:
            return self.failed.detail
        kind = self.failed.kind
        what = _NAMES.get(kind, f"a {kind} fault")
        node = f" of {self.trainer.host.name}" if self.trainer.host.name else ""
        return f"{what} on rank {self.trainer.rank}{node} in step {self.step} ({self.failed.detail})"


def worst_of(failures: Sequence[RankFailure]) -> list[RankFailure]:
    """Those of the most telling kind."""
    failures = [failure for failure in failures if not failure.planned] or failures
    worst = min((failure.rank_of_kind for failure in failures), default=None)
    return [failure for failure in failures if failure.rank_of_kind == worst]


def worst_for_each(failures: Iterable[RankFailure]) -> dict[Trainer, RankFailure]:
    worst: dict[Trainer, RankFailure] = {}
    for failure in sorted(failures, key=lambda each: each.rank_of_kind):
        worst.setdefault(failure.trainer, failure)
    return worst


class Attribution:
    def __init__(self, journal: Journal, validations: Validations, stalls: Stalls) -> None:
        self._journal, self._validations, self._stalls = journal, validations, stalls
        self._suspects: dict[int, RankFailure] = {}
        """Each trainer's last error that a bug could have caused."""
        self._stalled_step = -1

    def forget(self, trainer: Trainer) -> None:
        self._suspects.pop(trainer.number, None)

    def identify(self, trainer: Trainer, failed: Failed, group: Sequence[Trainer]) -> RankFailure:
        failure = RankFailure.of(trainer, failed)
        if failure.may_be_a_bug and self._validations.is_poisoned(trainer):
            self._validations.conclude(group, "failed")  # the poison was used as an index or an address
            failed = Failed("sticky", f"{failed.detail}, during validation")
            return replace(failure, failed=failed, blameless=True)
        return failure

    def is_scripts_error(self, failure: RankFailure, is_aborting: bool) -> bool:
        """One that comes back at the same place, after a replay, is left to the script."""
        trainer, failed, span = failure.trainer, failure.failed, failure.span
        if not failure.may_be_a_bug:
            return False
        last, self._suspects[trainer.number] = self._suspects.get(trainer.number), failure
        # After an abort, the script's work runs on garbage.
        if last is None or last.failed.script_error != failed.script_error or is_aborting:
            return False
        if max(last.span.start, span.start) >= min(last.span.stop, span.stop):
            return False
        say(f"rank {trainer.rank}: the error came back on a fresh context, so it is the script's")
        self._journal.write("script_error", ranks=[trainer.rank], step=failure.step, error=failed.detail)
        trainer.mark_unreplayable("its script has broken its CUDA context")
        trainer.host.order(orders.Blame(trainer.number, failed.script_error))
        return True

    def is_scripts_stall(self, failure: RankFailure, group: Sequence[Trainer], replays: int) -> bool:
        """`replays` have got to the same place without curing it."""
        if failure.failed.kind != "hang" or replays < _REPLAYS_OF_A_STALL:
            return False
        if failure.step != self._stalled_step:  # a deadlock moves a little as its ranks time out
            rank, self._stalled_step = failure.trainer.rank, failure.step
            say(f"rank {rank} stalls at the same place after a replay, so the stall is the script's")
            self._journal.write("script_stall", ranks=[rank], step=failure.step)
        self._stalls.ignore(group, time.monotonic())
        return True
