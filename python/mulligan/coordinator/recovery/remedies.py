"""Carries out the next step of an escalation within a recovery, and tells the user."""

import asyncio
import contextlib
import dataclasses
import enum
from collections.abc import Callable, Iterator, Sequence

from mulligan.coordinator.nodes import Nodes
from mulligan.coordinator.recovery.attribution import RankFailure
from mulligan.coordinator.recovery.escalation import LADDERS, Escalation, Remedy, Rung
from mulligan.coordinator.recovery.incident import Incident
from mulligan.coordinator.steps.stalls import Stalls
from mulligan.errors import say
from mulligan.faults import FaultKind
from mulligan.job.history import name_ranks
from mulligan.job.journal import Journal
from mulligan.protocol.trainer import Trainer

_PLANS = {
    Remedy.COMMUNICATORS: "new communicators",
    Remedy.PROXY: "a new proxy for {}",
    Remedy.NODE_PROXIES: "new proxies for {}",
    Remedy.MOVE: "another GPU or node for {}, if one is free,",
}


_DESPERATE_RETURNS = 7


class Cost(enum.Enum):
    """What it costs to end some proxies that work."""

    NOTHING = enum.auto()
    A_COPY = enum.auto()
    """Their weights must wait in host memory, which has room."""
    STEPS = enum.auto()
    """It has none, so the job goes back to its snapshot."""
    THE_JOB = enum.auto()


def _reason(failure: RankFailure, step: Rung) -> str:
    return f"{failure} has returned {step.returns} times"


class Remedies:
    def __init__(self, escalation: Escalation, stalls: Stalls, nodes: Nodes, journal: Journal) -> None:
        self._escalation, self._stalls, self._nodes, self._journal = escalation, stalls, nodes, journal
        self._save_reason, self._save_wanted = "", asyncio.Event()

    @contextlib.contextmanager
    def save_rather_than_wait(self, reason: str) -> Iterator[None]:
        """The job is to be suspended, which needs neither the network nor the GPU that is at fault."""
        self._save_reason = reason
        self._save_wanted.set()
        try:
            yield
        finally:
            self._save_wanted.clear()

    async def _pause(self, incident: Incident, seconds: float) -> None:
        if seconds:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._save_wanted.wait(), seconds)
                incident.hopeless = self._save_reason

    async def after_losses(self, incident: Incident, losses: Sequence[RankFailure]) -> None:
        """Before these ranks get new proxies."""
        pause = 0.0
        for failure in losses:
            step = self._escalation.after_lost_context(failure)
            self._tell(failure, step, [failure.trainer])
            pause = max(pause, step.pause)
            if step.remedy is Remedy.MOVE:
                incident.moving.add(failure.trainer)
            elif step.remedy is Remedy.SAVE:  # unless there is a spare node
                incident.without_gpu[failure.trainer] = _reason(failure, step)
        await self._pause(incident, pause)
        if incident.hopeless:
            incident.without_gpu |= {failure.trainer: incident.hopeless for failure in losses}

    async def after_waiting(
        self,
        incident: Incident,
        told: Sequence[RankFailure],
        cost_of: Callable[[Sequence[Trainer], bool], Cost],
    ) -> Sequence[Trainer]:
        """For network errors and stalls, once the reports show no lost context behind them.

        Returns the ranks whose proxies are to be replaced. `cost_of` is also told if their node stays.
        """
        if not told or (kind := told[0].kind) is None or kind not in LADDERS:
            return ()
        step = self._escalation.after_waiting(kind, [each.trainer for each in told])
        if kind is FaultKind.HANG and step.returns:
            self._stalls.be_more_patient()
        if step.remedy is Remedy.SAVE:
            incident.hopeless = _reason(told[0], step)
        if told[0].is_stuck:  # it has a new proxy already
            return ()
        suspects = self._suspects(incident, told, step.remedy)
        moves_node = step.remedy is Remedy.MOVE and self._nodes.has_spare
        if step.remedy not in (Remedy.COMMUNICATORS, Remedy.SAVE):
            cost = cost_of(suspects, not moves_node)
            if cost is Cost.THE_JOB or (cost is Cost.STEPS and step.returns < _DESPERATE_RETURNS):
                step, moves_node = dataclasses.replace(step, remedy=Remedy.COMMUNICATORS), False
        self._tell(told[0], step, suspects)
        await self._pause(incident, step.pause)
        # After another fault, the suspects may be the last replica.
        if incident.hopeless or incident.is_disturbed:
            return ()
        if moves_node:
            incident.leaving, incident.destination = suspects, None
            incident.why_leaving = _reason(told[0], step)
            return ()
        if step.remedy is Remedy.MOVE:
            incident.moving.update(suspects)
        return () if step.remedy in (Remedy.COMMUNICATORS, Remedy.SAVE) else suspects

    def _suspects(self, incident: Incident, told: Sequence[RankFailure], remedy: Remedy) -> list[Trainer]:
        suspects = [self._escalation.take_suspect()] if remedy is Remedy.MOVE else [c.trainer for c in told]
        if remedy is Remedy.NODE_PROXIES or (remedy is Remedy.MOVE and self._nodes.has_spare):
            nodes = {each.node for each in suspects}
            return [member for member in incident.present if member.node in nodes]
        return suspects

    def _tell(self, failure: RankFailure, step: Rung, trainers: Sequence[Trainer]) -> None:
        if not step.returns:
            return
        ranks, kind = sorted(each.rank for each in trainers), failure.kind
        details = {"returns": step.returns, "remedy": step.remedy.value, "pause": round(step.pause, 3)}
        self._journal.write("escalated", fault=failure.name, ranks=ranks, **details)
        if step.remedy is not Remedy.SAVE:
            plan = _PLANS[step.remedy].format(name_ranks(ranks))
            is_rerouted = kind is FaultKind.NCCL and step.remedy is not Remedy.COMMUNICATORS
            note = "; if NCCL then takes other ports, sums may round differently" * is_rerouted
            what = failure if failure.needs_proxy else "the fault"  # which has just had its line
            say(f"{what} has returned: {plan} in {step.pause:.2g} s{note}")
