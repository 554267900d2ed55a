"""Faults to inject. The agent sees no calls in this mode, so it kills a trainer at one of its messages."""

from mulligan.errors import UsageError
from mulligan.faults import Fault
from mulligan.job.journal import Journal
from mulligan.user.agent.ranks import Rank

_KINDS = ("trainer", "kill")
_PHASES = ("forward", "backward", "optimizer", "recovery")


def check(fault: Fault) -> None:
    if fault.kind not in _KINDS:
        problem = f"it has no proxy; use {' or '.join(_KINDS)}"
    elif fault.call is not None:
        problem = "it logs no calls; use a phase"
    elif fault.phase not in (None, *_PHASES):
        problem = f"its phases are {', '.join(_PHASES)}"
    else:
        return
    raise UsageError(f"--mode user cannot inject {fault}: {problem}")


class Injections:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.pending: list[Fault] = []

    def inject_if_due(self, rank: Rank, phase: str | None) -> bool:
        """Kills the rank if a fault is due in this phase of its step, or with no phase if one is due now."""
        for fault in self.pending:
            due_in = fault.phase or (phase if fault.step is None else "forward")
            if (fault.rank or 0) == rank.number and fault.step in (None, rank.step) and due_in == phase:
                self.pending.remove(fault)
                self._journal.write("injected", fault=str(fault), ranks=[rank.number], step=rank.step or 0)
                rank.connection.kill()
                return True
        return False
