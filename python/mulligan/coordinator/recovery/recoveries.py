"""Leads recoveries: freeze, restart, rebuild, refill, replay. A fault in any phase starts it again."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence

from mulligan.coordinator.checkpointing import contents
from mulligan.coordinator.nodes import Nodes
from mulligan.coordinator.ranks import Ranks, check_replayable
from mulligan.coordinator.recovery import planner
from mulligan.coordinator.recovery.attribution import Attribution, Planned, RankFailure, worst_for_each
from mulligan.coordinator.recovery.deposits import Deposits
from mulligan.coordinator.recovery.escalation import Escalation
from mulligan.coordinator.recovery.incident import Incident, has_misled, undoing
from mulligan.coordinator.recovery.placement import Placement
from mulligan.coordinator.recovery.remedies import Cost, Remedies
from mulligan.coordinator.recovery.replies import Disturbed, Replies, Superseded
from mulligan.coordinator.sdc.triage import Suspicion, Triage
from mulligan.coordinator.steps.snapshot_policy import SnapshotPolicy
from mulligan.coordinator.steps.stalls import Stalls
from mulligan.coordinator.steps.validation import Validations
from mulligan.errors import MulliganError
from mulligan.faults import FaultKind
from mulligan.host.tasks import Tasks
from mulligan.job.journal import Journal
from mulligan.job.outcome import Outcome, Source
from mulligan.job.settings import Settings
from mulligan.protocol import messages, orders
from mulligan.protocol.trainer import Node, Trainer

_CONFIRM_SECONDS = 5.0

Relaunch = Awaitable[Mapping[str, float]]
"""Gives the seconds of each phase, once the ranks run again."""
Save = Callable[[str, Incident, contents.Weights], Awaitable[None]]
"""Takes the reason, and the frozen ranks' weights if those are newer than their snapshots."""


class _Suspended(Exception):
    """The job has gone to disk, or back to a checkpoint."""


class Recoveries:
    def __init__(
        self,
        settings: Settings,
        ranks: Ranks,
        nodes: Nodes,
        journal: Journal,
        *,
        snapshot_policy: SnapshotPolicy,
        validations: Validations,
        triage: Triage,
        stalls: Stalls,
        placement: Placement,
        freeze: Callable[[Sequence[Trainer], int], None],
        settle: Callable[[], Awaitable[None]],
        save: Save,
        rewind: Callable[[Incident], bool],
        stop: Callable[[str], None],
        on_over: Callable[[], None],
    ) -> None:
        self._settings, self._ranks, self._journal, self._stalls = settings, ranks, journal, stalls
        self._snapshot_policy, self._validations, self._triage = snapshot_policy, validations, triage
        self._placement, self._freeze_group, self._settle = placement, freeze, settle
        self._save, self._rewind, self._stop, self._on_over = save, rewind, stop, on_over
        self._attribution = Attribution(journal, validations, stalls)
        self._escalation = Escalation(settings.hang_timeout)
        self._remedies = Remedies(self._escalation, stalls, nodes, journal)
        self._replies = Replies(stalls)
        self._deposits = Deposits(ranks, snapshot_policy, self._replies)
        self.count = 0
        self._begun = 0
        self._epoch = 0
        self._incident: Incident | None = None
        self._tasks = Tasks()
        self._frozen: frozenset[Trainer] = frozenset()
        self._is_aborting = False
        self._silent: dict[Trainer, bool] = {}

    @property
    def is_active(self) -> bool:
        return self._incident is not None

    def covers(self, group: Sequence[Trainer]) -> bool:
        return bool(self._frozen) and not self._frozen.isdisjoint(group)

    def is_aborting(self, group: Sequence[Trainer]) -> bool:
        """Whether it is in the first phase of a recovery, which has a deadline of its own."""
        return self._is_aborting and self.covers(group)

    def cancel(self) -> None:
        self._tasks.cancel()

    def abandon(self) -> None:
        """The trainers are gone."""
        self.cancel()
        self._clear()
        self._escalation.reset()

    def forget(self, trainer: Trainer) -> None:
        self._attribution.forget(trainer)
        self._escalation.forget(trainer)
        self._silent.pop(trainer, None)

    async def calm(self) -> None:
        while self.is_active:
            await asyncio.sleep(0.01)

    async def give_way(self, reason: str) -> None:
        """To a suspension. A recovery that is waiting for a fault to pass saves the job itself."""
        with self._remedies.save_rather_than_wait(reason):
            await self.calm()

    def relaunch(self, trainers: Sequence[Trainer], purpose: str) -> Relaunch:
        """Gives these ranks new proxies, on the GPUs that they name. Precondition: no recovery is active."""
        incident = self._restart_for(trainers, Planned(purpose, needs_proxy=True)) if trainers else Incident()

        async def phases() -> Mapping[str, float]:
            await self.calm()
            return incident.phases

        return phases()

    def relaunch_soon(self, trainers: Sequence[Trainer], purpose: str) -> None:
        self._restart_for(trainers, Planned(purpose, needs_proxy=True))

    def depart(self, trainers: Sequence[Trainer], target: Node) -> Awaitable[None]:
        """Moves these ranks' node to a spare. Precondition: no recovery is active."""
        incident = self._restart_for(
            trainers, Planned(f"the move of {trainers[0].node.name}", needs_proxy=False)
        )
        incident.leaving, incident.destination = list(trainers), target

        async def arrival() -> None:
            await self.calm()
            if incident.refusal or incident.leaving:
                raise MulliganError(incident.refusal or "the job has ended, or has gone back to a checkpoint")

        return arrival()

    def investigate(self, suspicion: Suspicion) -> None:
        """Replays what may have been corrupted. Nothing is said unless it turns out to have been."""
        incident = self._open()
        if suspicion.is_from_drift:
            incident.dead_end = (
                f"{suspicion.finding} in step {suspicion.iteration}, just after a replay that drifted: one"
                " rank may have read a value before the fault, and another after it"
            )
        elif suspicion not in incident.suspicions:
            incident.suspicions.append(suspicion)
        if suspicion.from_snapshot:
            incident.barred = incident.barred or "it was the last state known to be good"
        purpose = f"the replay of step {suspicion.iteration}, in which {suspicion.finding}"
        self._restart_for(suspicion.group, Planned(purpose, needs_proxy=False))

    def _restart_for(self, trainers: Sequence[Trainer], purpose: Planned) -> Incident:
        incident = self._open()
        incident.failures += [
            RankFailure(each, purpose, each.shared.iteration, blameless=True, planned=True)
            for each in trainers
        ]
        self._freeze(incident)
        return incident

    def continue_from(self, count: int) -> None:
        self.count = self._begun = count

    def count_one(self) -> None:
        limit = self._settings.max_recoveries
        if limit is not None and self._begun >= limit:
            raise MulliganError(f"--max-recoveries {limit} is used up")
        self._begun += 1

    def note_recovered(self, outcome: Outcome) -> None:
        self.count += 1
        if outcome.source == Source.MEMORY:
            self._snapshot_policy.on_replayed_snapshot()
        outcome.report(self._journal)

    def on_reply(self, trainer: Trainer, message: object) -> None:
        self._replies.add(trainer, message)
        if self._incident and isinstance(message, messages.CaughtUp):
            self._incident.wrong_steps.append(message.wrong_steps)
            has_drifted = message.drifts or self._incident.has_changed_value
            # A write that the replay is looking into may be the script's, and part the replicas by itself.
            if has_drifted and not any(each.anomaly.blocks for each in self._incident.suspicions):
                self._triage.note_drift(trainer)

    def on_interruption(
        self, trainer: Trainer, cause: messages.Failed | messages.Unproven | messages.Change
    ) -> None:
        group = self._ranks.group_of([trainer])
        if trainer.shared.script_error or not any(member.alive for member in group):
            return
        if isinstance(cause, messages.Change):
            purpose = Planned("a replay gave another value than the script had read", needs_proxy=False)
            self._restart_for([trainer], purpose).note_change(trainer, cause, self._validations)
            return
        failure = self._attribution.identify(trainer, cause, group)
        if isinstance(cause, messages.Unproven) and self._was_silent(trainer):
            failure = dataclasses.replace(failure, planned=True)
        if not self.is_active:
            if self._escalation.reset_if_past():
                self._stalls.be_as_patient_as_before()
            if self._attribution.is_scripts_stall(failure, group, self._escalation.hangs):
                return
        if self._attribution.is_scripts_error(failure, self.is_aborting([trainer])):
            if self._incident and trainer in self._incident.group:
                self._incident.script_error = True
                self._replies.wake()
            return
        incident = self._open()
        incident.failures.append(failure)
        self._escalation.note(failure)
        if failure.kind is FaultKind.HANG:  # which rank is to blame shows only after the aborts
            self._journal.write("stalled", ranks=[trainer.rank], step=failure.step)
        # At once, not when the task next runs.
        self._freeze(incident)

    def _was_silent(self, trainer: Trainer) -> bool:
        """Whether the user knows nothing of the rank's latest recovery, which an `Unproven` continues."""
        if self._incident and trainer in self._frozen:
            return self._incident.is_planned
        return self._silent.get(trainer, False)

    def _open(self) -> Incident:
        if self._incident is None:
            self._incident = Incident()
            self._tasks.start(self._lead(self._incident))
        return self._incident

    def _freeze(self, incident: Incident) -> None:
        incident.group = self._ranks.group_of(dict.fromkeys(each.trainer for each in incident.failures))
        self._epoch = max(self._epoch, *(member.shared.epoch for member in incident.group)) + 1
        self._frozen, self._is_aborting = frozenset(incident.group), True
        self._freeze_group(incident.group, self._epoch)
        self._replies.clear()

    async def _lead(self, incident: Incident) -> None:
        try:
            while True:  # a fault that keeps cutting it short escalates to a save
                with contextlib.suppress(Disturbed):
                    await self._attempt(incident)
                    break
        except Superseded:
            if incident.dead_end and any(suspicion.is_proven for suspicion in incident.suspicions):
                self._stop(incident.dead_end)
            for member in incident.group:
                member.send(messages.Release())
            for suspicion in incident.suspicions:
                if suspicion.cause is None:
                    self._triage.close(suspicion, "unknown", "the script ended first")
        except MulliganError as error:
            self._stop(f"cannot {incident.task}: {error}")
            return  # frozen for good
        except _Suspended:
            return
        was_silent = incident.is_planned and all(each.cause != "hardware" for each in incident.suspicions)
        self._silent |= dict.fromkeys(incident.group, was_silent)
        self._clear()
        self._retire_corrupters(incident)

    def _retire_corrupters(self, incident: Incident) -> None:
        culprits = [
            m
            for suspicion in incident.suspicions
            if suspicion.is_certain
            for m in suspicion.culprits
            if m.alive
        ]
        if evicted := [member for member in culprits if self._placement.convict(member)]:
            self._restart_for(
                evicted, Planned(f"the move of rank {evicted[0].rank} off its GPU", needs_proxy=True)
            )

    def _clear(self) -> None:
        self._incident, self._frozen = None, frozenset()
        self._replies.clear()
        self._on_over()

    async def _attempt(self, incident: Incident) -> None:
        start = time.monotonic()
        await self._restart(incident)
        reports = await self._replies.gather_reports(incident, self._on_stuck)
        await self._escalate(incident, incident.announce(self._journal), reports)
        if moved := await self._placement.move_node(incident):
            self._restart_for(moved, Planned(f"the move to {moved[0].node.name}", needs_proxy=True))
        if incident.is_disturbed:
            raise Disturbed
        if incident.is_lost:
            if not (incident.dead_end and self._rewind(incident)):
                await self._emergency_checkpoint(incident, reports)
            raise _Suspended
        self._is_aborting = False
        if not (incident.is_planned or incident.is_counted):
            incident.is_counted = True
            self.count_one()
        incident.plan = plan = self._plan(incident, reports)
        restarted = time.monotonic()
        is_exact = self._validations.stays_exact(incident.group, incident.has_new_ports)
        suspect = incident.suspect_steps
        for member, restore in incident.replays.orders(plan.restores, reports, is_exact, suspect).items():
            member.send(restore)
        restored = await self._replies.gather(incident, messages.Restored)
        refilled = time.monotonic()
        for member in incident.group:
            member.send(messages.Replay())
        caught_up = await self._replies.gather(incident, messages.CaughtUp)
        for member in incident.group:
            member.send(messages.Release())
        rebuild = max(each.phases["rebuild"] for each in restored.values())
        incident.phases = {
            "restart": restarted - start,
            "rebuild": rebuild,
            "refill": refilled - restarted - rebuild,
            "replay": time.monotonic() - refilled,
        }
        seconds = time.monotonic() - incident.started
        await self._confirm(incident)
        outcome = incident.outcome(plan, seconds, sum(each.drifts for each in caught_up.values()))
        if is_exact and outcome.drifted_values:  # on a rank that was not the one to compare
            self._validations.note_varying(incident.group, outcome.step)
        if not (incident.script_error or incident.is_planned):
            self.note_recovered(outcome)
        for suspicion in (each for each in incident.suspicions if each.cause == "hardware"):
            undone = undoing(suspicion, outcome, incident.wrong_steps, self._journal)
            if has_misled(suspicion, caught_up):
                self._take_back(incident, suspicion)
            self.note_recovered(undone)
            if suspicion.is_proven:
                self.count_one()

    def _take_back(self, incident: Incident, suspicion: Suspicion) -> None:
        """Goes back to a checkpoint, or saves and stops. A job that may be healthy is not stopped."""
        incident.note_misled(suspicion)
        if self._rewind(incident):
            raise _Suspended
        if suspicion.is_proven:
            self._restart_for(suspicion.group, Planned(incident.dead_end, needs_proxy=False))
            raise Disturbed

    async def _emergency_checkpoint(
        self, incident: Incident, reports: dict[Trainer, messages.Report]
    ) -> None:
        """Saves what a recovery would have used, and ends the job."""
        why = incident.dead_end or next(iter(incident.without_gpu.values()), incident.hopeless)
        for member in incident.without_gpu:
            point = self._ranks.points_of(member).point
            reports[member] = messages.Report((None,) * len(point.replicated if point else ()))
        try:
            plan = self._plan(incident, reports)
            weights: contents.Weights = {}
            if not any(restore.from_snapshot for restore in plan.restores.values()):
                weights = await self._deposits.for_checkpoint(incident, plan, reports)
            await self._save(why, incident, weights)
        except MulliganError as error:
            raise MulliganError(f"{why}; {error}") from None

    async def _restart(self, incident: Incident) -> None:
        settled = None
        while settled != self._epoch:
            settled = self._epoch
            await self._settle()
        check_replayable(incident.group)
        fresh, incident.handled = incident.failures[incident.handled :], len(incident.failures)
        for failure in fresh:
            trainer, cause = failure.trainer, failure.cause
            if (
                isinstance(cause, messages.Failed)
                and cause.kind is FaultKind.DAMAGE
                and not self._snapshot_policy.skip_damage(trainer, cause.position)
            ):
                incident.dead_end = "no recovery point comes after the damage"
            if isinstance(cause, messages.Unproven):
                if incident.plan and incident.plan.restores[trainer.number].from_snapshot:
                    raise MulliganError(f"on rank {trainer.rank}, {cause.detail}")
                incident.barred = cause.detail
        lost = worst_for_each(
            each for each in fresh if each.needs_proxy and each.trainer not in incident.without_gpu
        )
        for trainer in lost:
            trainer.node.order(orders.KillProxy(trainer.number))
        for member in incident.group:
            point = self._ranks.points_of(member).point
            member.send(messages.Abort(self._epoch, point.replicated if point else (), member.devices_in_use))
        await self._remedies.after_losses(incident, [each for each in lost.values() if not each.blameless])
        strikes = {
            each: self._escalation.is_strike(lost[each]) for each in lost if each not in incident.without_gpu
        }
        await self._placement.replace(incident, strikes)
        for trainer in strikes:
            self._snapshot_policy.forget_cut(trainer)

    async def _escalate(
        self, incident: Incident, told: Sequence[RankFailure], reports: dict[Trainer, messages.Report]
    ) -> None:
        def needs(victims: Sequence[Trainer]) -> Cost:
            blank = {each: messages.Report((None,) * len(reports[each].checksums)) for each in victims}
            try:
                restores = self._plan(incident, reports | blank).restores.values()
            except MulliganError:
                return Cost.THE_JOB
            return Cost.STEPS if any(each.from_snapshot for each in restores) else Cost.NOTHING

        def cost_of(victims: Sequence[Trainer], may_copy: bool) -> Cost:
            if (cost := needs(victims)) is needs(()):
                return Cost.NOTHING
            has_room = all(self._snapshot_policy.fits_two(each) for each in victims)
            return Cost.A_COPY if may_copy and has_room else cost

        if incident.is_lost:
            return
        if renewed := await self._remedies.after_waiting(incident, told, cost_of):
            if cost_of(renewed, True) is Cost.A_COPY:
                await self._deposits.for_new_proxies(incident, {each: reports[each] for each in renewed})
            self._restart_for(renewed, Planned(f"the recovery from {told[0]}", needs_proxy=True))

    def _on_stuck(self, incident: Incident, stuck: Sequence[Trainer]) -> None:
        steps = {each.trainer: each.step for each in incident.failures}
        failed = messages.Failed(FaultKind.HANG, "it did not come back from an abort")
        for each in stuck:
            step = steps.get(each, each.shared.iteration)
            incident.failures.append(RankFailure(each, failed, step, is_stuck=True))
        self._freeze(incident)

    def _plan(self, incident: Incident, reports: dict[Trainer, messages.Report]) -> planner.Plan:
        return incident.choose_plan(self._ranks, reports, self._epoch)

    async def _confirm(self, incident: Incident) -> None:
        """An error that may be the script's counts as recovered from only once the device has got past it.

        Likewise a replay that is to decide a case.
        """
        deadline = time.monotonic() + _CONFIRM_SECONDS
        for failure in [each for each in incident.failures if each.may_be_a_bug]:
            trainer = failure.trainer
            while trainer.alive and trainer.shared.finished < failure.span.stop:
                if incident.is_disturbed:
                    raise Disturbed
                if trainer.shared.setup:
                    deadline = time.monotonic() + _CONFIRM_SECONDS
                if incident.script_error or time.monotonic() > deadline:
                    break
                await self._replies.wait(0.005)
        while not incident.is_disturbed and (
            undecided := [suspicion for suspicion in incident.suspicions if suspicion.cause is None]
        ):
            if incident.script_error or not any(member.alive for member in incident.group):
                raise Superseded
            await self._replies.wait(0.005)
            self._triage.review(undecided[0].group)
        if incident.is_disturbed:
            raise Disturbed
