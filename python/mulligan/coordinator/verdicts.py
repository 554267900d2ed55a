"""Whose fault it is: the hardware's, an injection's or the script's."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mulligan import orders
from mulligan.coordinator.journal import Journal
from mulligan.errors import say
from mulligan.messages import Failed
from mulligan.referee.referee import Referee
from mulligan.referee.trainer import Trainer

# Most telling first: a dead proxy also shows as a network error or a stall on its peers.
_KINDS = ("lost", "kill", "sticky", "hang", "nccl", "unproven", "inquiry")
CONTEXT_LOST = ("lost", "kill", "sticky")
_FAULTS_IN_A_STEP = 8
_INJECTED = "injected"


@dataclass(frozen=True)
class Casualty:
    trainer: Trainer
    failed: Failed
    step: int
    blameless: bool
    """Mulligan caused it, so it says nothing about the script or the GPU."""
    planned: bool = False
    """It is no fault at all: the rank is being moved or resumed."""

    def __str__(self) -> str:
        if self.planned:
            return self.failed.detail
        kind = self.failed.kind
        what = "a doubt about the last recovery" if kind == "unproven" else f"a {kind} fault"
        node = f" of {self.trainer.host.name}" if self.trainer.host.name else ""
        return f"{what} on rank {self.trainer.rank}{node} in step {self.step} ({self.failed.detail})"


def worst_of(casualties: Sequence[Casualty]) -> list[Casualty]:
    """Those of the most telling kind, and of these the injected ones if there are any."""
    casualties = [casualty for casualty in casualties if not casualty.planned] or casualties
    kind = min((casualty.failed.kind for casualty in casualties), key=_KINDS.index, default=None)
    alike = [casualty for casualty in casualties if casualty.failed.kind == kind]
    return [casualty for casualty in alike if casualty.failed.detail == _INJECTED] or alike


class Verdicts:
    def __init__(self, referee: Referee, journal: Journal, stop: Callable[[str], None]) -> None:
        self._referee, self._journal, self._stop = referee, journal, stop
        self._injected: dict[int, tuple[str, int]] = {}
        self._history: dict[int, list[Casualty]] = {}
        """Each trainer's faults since it last finished a step."""

    def on_struck(self, trainer: Trainer, kind: str, step: int) -> None:
        self._injected[trainer.number] = kind, step

    def forget_injection(self, trainer: Trainer) -> None:
        self._injected.pop(trainer.number, None)

    def forget(self, trainer: Trainer) -> None:
        self.forget_injection(trainer)
        self._history.pop(trainer.number, None)

    def identify(self, trainer: Trainer, failed: Failed, group: Sequence[Trainer]) -> Casualty:
        kind, step = self._injected.get(trainer.number, ("", 0))
        if kind == failed.kind or (kind, failed.kind) == ("lost", "kill"):
            self.forget_injection(trainer)
            return Casualty(trainer, Failed(kind, _INJECTED), step, True)
        blameless = bool(self._injected) and any(member.number in self._injected for member in group)
        if self._referee.trials.is_poisoned(trainer) and failed.script_error and not blameless:
            self._referee.trials.conclude(group, "failed")  # the poison was used as an index or an address
            failed, blameless = Failed("sticky", f"{failed.detail}, during validation"), True
        return Casualty(trainer, failed, trainer.shared.step, blameless)

    def stuck(self, trainer: Trainer) -> Casualty:
        kind, step = self._injected.pop(trainer.number, ("", trainer.shared.step))
        failed = Failed("hang", _INJECTED if kind else "it did not come back from an abort")
        return Casualty(trainer, failed, step, bool(kind))

    def is_the_scripts(self, casualty: Casualty, group: Sequence[Trainer], recovering: bool) -> bool:
        """An error or a stall that comes back in the same step, after a replay, is left to the script."""
        trainer, failed, step = casualty.trainer, casualty.failed, casualty.step
        if casualty.blameless or failed.kind == "unproven":
            return False
        history = [old for old in self._history.get(trainer.number, []) if old.step == step]
        self._history[trainer.number] = [*history, casualty]
        if sum(old.failed.kind == failed.kind for old in history) >= _FAULTS_IN_A_STEP and not recovering:
            self._stop(f"rank {trainer.rank} keeps failing in step {step}: {failed.detail}")
        if trainer.number in self._referee.aborting or failed not in (old.failed for old in history):
            return False
        if failed.script_error:
            say(f"rank {trainer.rank}: the error came back on a fresh context, so it is the script's")
            self._journal.write("script_error", ranks=[trainer.rank], step=step, error=failed.detail)
            trainer.protection.unreplayable = "its script has broken its CUDA context"
            trainer.host.order(orders.Blame(trainer.number, failed.script_error))
            return True
        if failed.kind == "hang" and not recovering:
            say(f"rank {trainer.rank} stalls at the same place after a replay, so the stall is the script's")
            self._referee.stalls.excuse(group, time.monotonic())
            return True
        return False
