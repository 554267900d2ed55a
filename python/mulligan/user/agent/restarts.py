"""Times and reports a recovery, from the fault until every rank has loaded, and limits their number."""

import signal
import time
from dataclasses import dataclass, field
from pathlib import Path

from mulligan.errors import MulliganError, say
from mulligan.faults import FaultKind, FaultName
from mulligan.job.command import Command
from mulligan.job.history import name_ranks
from mulligan.job.journal import Journal
from mulligan.job.outcome import Outcome, Source
from mulligan.job.settings import Settings
from mulligan.user.agent.checkpointer import Checkpointer
from mulligan.user.agent.ranks import Ranks
from mulligan.user.agent.user_store import UserCheckpoint

MOST_WITHOUT_PROGRESS = 5


@dataclass
class _Incident:
    """One recovery. Further faults before the job runs again are part of it."""

    fault: FaultName
    ranks: list[int]
    step: int
    was_in_step: bool
    start: float = field(default_factory=time.monotonic)
    phases: dict[str, float] = field(default_factory=dict)
    saved: Path | None = None

    def end_phase(self, name: str) -> None:
        taken = time.monotonic() - self.start - sum(self.phases.values())
        self.phases[name] = self.phases.get(name, 0.0) + taken


class Restarts:
    def __init__(
        self, settings: Settings, journal: Journal, command: Command, checkpointer: Checkpointer
    ) -> None:
        self._settings, self._journal = settings, journal
        self._command, self._checkpointer = command, checkpointer
        self._incident: _Incident | None = None
        self._from_step: int | None = None
        self._repeats = self._restarts = 0
        self.count = 0
        """The recoveries after which the job ran again."""

    @property
    def is_active(self) -> bool:
        return self._incident is not None

    def note_fault(self, fault: FaultName, failed: list[int], step: int, detail: str, ranks: Ranks) -> None:
        step = self._incident.step if self._incident and ranks.step is None else step
        self._journal.write("fault", fault=fault, ranks=failed, step=step, detail=detail)
        who = f" on {name_ranks(failed)}" if failed else ""
        say(f"a {fault} fault{who} in step {step} ({detail})")
        if self._incident is None:
            self._incident = _Incident(fault, [], step, ranks.step is not None and not ranks.have_left)
        self._incident.ranks = sorted({*self._incident.ranks, *failed})

    async def save(self, ranks: Ranks) -> None:
        incident = self._incident
        assert incident
        incident.saved = await self._checkpointer.take(ranks, "just in time", everyone=True) or incident.saved
        if not incident.saved:
            self._checkpointer.interval.note_failure(time.monotonic())
        incident.end_phase("save")

    def on_registered(self) -> None:
        if self._incident:
            self._incident.end_phase("restart")

    def on_running(self, choice: UserCheckpoint | None, everyone: list[int]) -> None:
        first = choice.manifest.step if choice else 0
        if incident := self._incident:
            self._incident = None
            self.count += 1
            incident.end_phase("load")
            source, reason = Source.DISK, "there is none, so from the beginning"
            if choice:
                reason = str(choice.path)
                if choice.path == incident.saved:
                    source = Source.PEER if choice.borrowers else Source.OWN
            replayed = max(incident.step - first + incident.was_in_step, 0)
            seconds = time.monotonic() - incident.start
            fault, ranks, step = incident.fault, incident.ranks, incident.step
            outcome = Outcome(
                fault, ranks, step, source, reason, replayed, 0, seconds, incident.phases, everyone
            )
            outcome.report(self._journal)
        elif choice:
            self._journal.write("resumed", path=choice.path, step=first, source=Source.DISK)
            say(f"resumed in step {first} from {choice.path}")

    def check_bounds(self) -> None:
        """Counts a restart, or raises if none is allowed."""
        step, most = self._checkpointer.step, self._settings.max_recoveries
        self._repeats = self._repeats + 1 if step == self._from_step else 1
        self._from_step = step
        self._restarts += 1
        if number := self._command.ending_signal:
            error = MulliganError(f"{signal.Signals(number).name} came during a recovery")
            error.status = 128 + number
        elif most is not None and self._restarts > most:
            error = MulliganError(f"the job would need more recoveries than --max-recoveries {most}")
        elif self._repeats > MOST_WITHOUT_PROGRESS:
            assert self._incident
            hint = "is the host out of memory?"
            hint = (
                "if it is only slow, raise --hang-timeout" if self._incident.fault is FaultKind.HANG else hint
            )
            error = MulliganError(
                f"the job has been restarted from step {step or 0} {MOST_WITHOUT_PROGRESS} times ({hint})"
            )
        else:
            return
        if step is not None:
            error.args = (f"{error}; `mulligan resume` continues from step {step}",)
        raise error
