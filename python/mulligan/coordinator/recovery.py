"""Leads recoveries: freeze, restart, rebuild, refill, replay. A fault in any phase starts it again."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar

from mulligan import messages
from mulligan._native import lib
from mulligan.agent.inquiries import Case
from mulligan.agent.node import Node
from mulligan.agent.trainer import Trainer
from mulligan.checkpoints.device_state import Piece, pieces_of
from mulligan.coordinator import planner, rescue
from mulligan.coordinator.incident import Incident, undoing
from mulligan.coordinator.journal import Journal
from mulligan.coordinator.outcome import Outcome
from mulligan.coordinator.verdicts import CONTEXT_LOST, Casualty, Verdicts
from mulligan.errors import MulliganError, say
from mulligan.settings import Settings

_ATTEMPTS = 16
_PHASE_SECONDS = 600.0
_START_SECONDS = 120.0
_EXIT_SECONDS = 60.0
_CONFIRM_SECONDS = 5.0

Reply = TypeVar("Reply")
Relaunch = Awaitable[Mapping[str, float]]
"""Gives the seconds of each phase, once the ranks run again."""
Suspend = Callable[[str, Sequence[Trainer], Mapping[Trainer, Sequence[Piece]]], Awaitable[None]]
"""Takes the reason, the frozen ranks, and their weights if those are newer than their snapshots."""


class _Disturbed(Exception):
    """Another fault has struck."""


class _Moot(Exception):
    """There is nothing left to recover: the script has met its own error, or has exited."""


class _Suspended(Exception):
    """The job has gone to disk."""


class Recoveries:
    def __init__(
        self,
        settings: Settings,
        node: Node,
        journal: Journal,
        stop: Callable[[str], None],
        on_over: Callable[[], None],
        suspend: Suspend,
    ) -> None:
        self._settings, self._node, self._journal, self._stop = settings, node, journal, stop
        self.verdicts = Verdicts(node, journal, stop)
        self._on_over, self._suspend = on_over, suspend
        self.count = 0
        self._begun = 0
        self._epoch = 0
        self._incident: Incident | None = None
        self._task: asyncio.Task[None] | None = None
        self._news = asyncio.Event()
        self._replies: dict[Trainer, list[object]] = {}
        self._freezes: dict[Trainer, messages.Freeze] = {}

    @property
    def is_active(self) -> bool:
        return self._incident is not None

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    def abandon(self) -> None:
        """The trainers are gone."""
        self.cancel()
        self._clear()

    async def calm(self) -> None:
        while self.is_active:
            await asyncio.sleep(0.01)

    def relaunch(self, trainers: Sequence[Trainer], purpose: str) -> Relaunch:
        """Gives these ranks new proxies, on the GPUs that they name. Precondition: no recovery is active."""
        incident = self._restart_for(trainers, messages.Failed("kill", purpose)) if trainers else Incident()

        async def phases() -> Mapping[str, float]:
            await self.calm()
            return incident.phases

        return phases()

    def inquire(self, case: Case) -> None:
        """Replays what may have been corrupted. Nothing is said unless it turns out to have been."""
        incident = self._open()
        if case not in incident.cases:
            incident.cases.append(case)
        if case.from_snapshot:
            incident.barred = incident.barred or "it was the last state known to be good"
        purpose = f"the replay of step {case.anomaly.step}, in which {case.finding}"
        self._restart_for(case.group, messages.Failed("inquiry", purpose))

    def _restart_for(self, trainers: Sequence[Trainer], purpose: messages.Failed) -> Incident:
        incident = self._open()
        incident.casualties += [
            Casualty(each, purpose, each.shared.step, True, planned=True) for each in trainers
        ]
        self._freeze(incident)
        self._news.set()
        return incident

    def count_one(self) -> None:
        limit = self._settings.max_recoveries
        if limit is not None and self._begun >= limit:
            raise MulliganError(f"--max-recoveries {limit} is used up")
        self._begun += 1

    def note_recovered(self, outcome: Outcome) -> None:
        self.count += 1
        if outcome.source == "memory":
            self._node.keeper.interval.note_failure(time.monotonic())
        outcome.report(self._journal)

    def on_proxy(self, trainer: Trainer) -> None:
        if trainer in self._freezes:
            trainer.send(self._freezes[trainer])

    def on_reply(self, trainer: Trainer, message: object) -> None:
        self._replies.setdefault(trainer, []).append(message)
        if self._incident and isinstance(message, messages.CaughtUp):
            self._incident.wrong_steps.append(message.wrong_steps)
        self._news.set()

    def on_fault(self, trainer: Trainer, failed: messages.Failed) -> None:
        group = self._node.group_of([trainer])
        if trainer.shared.script_error or not any(member.alive for member in group):
            return
        casualty = self.verdicts.identify(trainer, failed, group)
        if self.verdicts.is_the_scripts(casualty, group, self.is_active):
            if self._incident and trainer in self._incident.group:
                self._incident.script_error = True
                self._news.set()
            return
        incident = self._open()
        incident.casualties.append(casualty)
        if failed.kind == "hang":  # which rank is to blame shows only after the aborts
            self._journal.write("stalled", ranks=[trainer.rank], step=casualty.step)
        # At once, not when the task next runs.
        self._freeze(incident)
        self._news.set()

    def _open(self) -> Incident:
        if self._incident is None:
            self._incident = Incident()
            self._task = asyncio.create_task(self._lead(self._incident))
            self._task.add_done_callback(lambda task: task.cancelled() or task.result())
        return self._incident

    def _freeze(self, incident: Incident) -> None:
        self._epoch += 1
        incident.group = self._node.group_of(dict.fromkeys(each.trainer for each in incident.casualties))
        self._node.recovering = {member.number for member in incident.group}
        self._node.aborting = set(self._node.recovering)
        self._node.freeze(incident.group, self._epoch)
        self._replies.clear()
        self._freezes.clear()

    async def _lead(self, incident: Incident) -> None:
        try:
            for _ in range(_ATTEMPTS):
                with contextlib.suppress(_Disturbed):
                    await self._attempt(incident)
                    break
            else:
                raise MulliganError(f"the recovery was cut short {_ATTEMPTS} times")
        except _Moot:
            for member in incident.group:
                member.send(messages.Release())
            for case in incident.cases:
                if case.cause is None:
                    self._node.inquiries.close(case, "unknown", "the script ended first")
        except MulliganError as error:
            self._stop(f"cannot {incident.task}: {error}")
            return  # frozen for good
        except _Suspended:
            return
        self._clear()
        self._retire_corrupters(incident)

    def _retire_corrupters(self, incident: Incident) -> None:
        culprits = [m for case in incident.cases if case.is_certain for m in case.culprits if m.alive]
        if evicted := [
            m for m in culprits if len(m.gpus_in_use) == 1 and self._node.gpus.convict(m.gpus_in_use[0])
        ]:
            self._restart_for(
                evicted, messages.Failed("kill", f"the move of rank {evicted[0].rank} off its GPU")
            )

    def _clear(self) -> None:
        self._incident, self._node.recovering, self._node.aborting = None, set(), set()
        self._freezes.clear()
        self._replies.clear()
        self._on_over()

    async def _attempt(self, incident: Incident) -> None:
        start = time.monotonic()
        await self._restart(incident)
        reports = await self._gather(incident, messages.Report, self._report_deadline(incident))
        incident.announce(self._journal)
        if incident.homeless:
            await self._rescue(incident, reports)
            raise _Suspended
        self._node.aborting = set()
        self._freezes.clear()
        if not incident.is_planned:
            self.count_one()
        incident.plan = plan = self._plan(incident, reports)
        restarted = time.monotonic()
        for member in incident.group:
            member.send(dataclasses.replace(plan.restores[member.number], amending=bool(incident.cases)))
        restored = await self._gather(incident, messages.Restored)
        refilled = time.monotonic()
        for member in incident.group:
            member.preload = None
            member.send(messages.Replay())
        caught_up = await self._gather(incident, messages.CaughtUp)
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
        if not (incident.script_error or incident.is_planned):
            self.note_recovered(outcome)
        for case in incident.cases:
            if case.cause == "hardware":
                self.note_recovered(undoing(case, outcome, incident.wrong_steps, self._journal))
                self.count_one()

    async def _rescue(self, incident: Incident, reports: dict[Trainer, messages.Report]) -> None:
        """Saves what a recovery would have used, and suspends the job."""
        why, holdings = next(iter(incident.homeless.values())), self._node.gates.holdings
        for member in incident.homeless:
            point = holdings[member.number].point
            reports[member] = messages.Report((None,) * len(point.replicated if point else ()))
        try:
            plan, weights = self._plan(incident, reports), {}
            if not any(restore.from_snapshot for restore in plan.restores.values()):
                held_by = rescue.holders(plan, {member.number: each.sums for member, each in reports.items()})
                for member in incident.group:
                    blocks = tuple(block for number, block in held_by.values() if number == member.number)
                    order = messages.Snapshot(tuple(filter(None, [holdings[member.number].snapshot])))
                    member.send(messages.Deposit(blocks, self._node.keeper.complete(member, order)))
                deposits = {
                    member.number: {piece.block: piece for piece in pieces_of(each.saved, member.pool)}
                    for member, each in (await self._gather(incident, messages.Deposited)).items()
                }
                weights = {m: rescue.weights(plan, m.number, held_by, deposits) for m in incident.group}
            await self._suspend(why, incident.group, weights)
        except MulliganError as error:
            raise MulliganError(f"{why}; {error}") from None

    async def _restart(self, incident: Incident) -> None:
        for member in incident.group:
            if member.protection.unreplayable:
                raise MulliganError(f"on rank {member.rank}, {member.protection.unreplayable}")
        fresh, incident.handled = incident.casualties[incident.handled :], len(incident.casualties)
        for casualty in fresh:
            if casualty.failed.kind == "unproven":
                if incident.plan and incident.plan.restores[casualty.trainer.number].from_snapshot:
                    raise MulliganError(f"on rank {casualty.trainer.rank}, {casualty.failed.detail}")
                incident.barred = casualty.failed.detail
        lost = {
            each.trainer: each
            for each in fresh
            if each.failed.kind in CONTEXT_LOST or each.trainer in incident.stuck
            if each.trainer not in incident.homeless
        }
        incident.stuck = set()
        for trainer in lost:
            if trainer.proxy:
                trainer.proxy.kill()
        for member in incident.group:
            point = self._node.gates.holdings[member.number].point
            devices = frozenset(member.gpus.index(gpu) for gpu in member.gpus_in_use)
            replicated = point.replicated if point else ()
            self._freezes[member] = messages.Freeze(self._epoch, replicated, devices, member.preload)
            member.send(self._freezes[member])
        for trainer, casualty in lost.items():
            await self._replace(incident, trainer, casualty)

    async def _replace(self, incident: Incident, trainer: Trainer, casualty: Casualty) -> None:
        gpus, failed = self._node.gpus, casualty.failed
        in_use = trainer.gpus_in_use
        if failed.kind == "sticky" and not casualty.blameless and not failed.script_error:
            gpus.strike(in_use[0])
        if trainer.proxy and not await trainer.proxy.wait(_EXIT_SECONDS):
            gpus.retire(in_use[0], "keeps a killed process from ending")
        for gpu in in_use:
            usable = gpus.usable(gpu)
            if usable is None:
                incident.homeless[trainer] = (
                    f"GPU {gpu} {gpus.retired[gpu]}, and no spare is left (see --spare-gpus)"
                )
                return
            if usable != gpu:
                trainer.move(gpu, usable)
                self._journal.write(
                    "moved", ranks=[trainer.rank], gpu=usable, retired=gpu, reason=gpus.retired[gpu]
                )
                say(
                    f"GPU {gpu} {gpus.retired[gpu]}: rank {trainer.rank} moves to GPU {usable},"
                    " where sums may round differently"
                )
        incident.restarted.add(trainer)
        self.verdicts.forget_injection(trainer)
        self._node.start_proxy(trainer, replacement=True)

    def _report_deadline(self, incident: Incident) -> Callable[[], None]:
        """A rank that does not get through its aborts and its queue is the one that hung."""
        patience = min(max(self._settings.hang_timeout / 4, 3.0), 20.0)
        last = {member: (member.shared.progress, time.monotonic()) for member in incident.present}

        def check() -> None:
            now = time.monotonic()
            for member, (progress, since) in last.items():
                starting = member.shared.activity == lib.MG_WAITING and member in incident.restarted
                if member.shared.progress != progress:
                    last[member] = member.shared.progress, now
                elif not self._replies.get(member) and now - since > (
                    _START_SECONDS if starting else patience
                ):
                    incident.casualties.append(self.verdicts.stuck(member))
                    incident.stuck.add(member)
            if incident.stuck:
                self._freeze(incident)

        return check

    async def _gather(
        self, incident: Incident, kind: type[Reply], check: Callable[[], None] = lambda: None
    ) -> dict[Trainer, Reply]:
        deadline = time.monotonic() + _PHASE_SECONDS
        progress = 0
        while True:
            check()
            if len(incident.casualties) > incident.handled:
                raise _Disturbed
            replies = {
                m: r for m in incident.present for r in self._replies.get(m, []) if isinstance(r, kind)
            }
            if len(replies) == len(incident.present):
                return replies
            exited = not any(member.alive for member in incident.group)
            if exited or (incident.script_error and kind is messages.CaughtUp):
                raise _Moot
            if progress != (progress := sum(member.shared.progress for member in incident.group)):
                deadline = time.monotonic() + _PHASE_SECONDS
            elif time.monotonic() > deadline:
                raise MulliganError(f"the recovery made no progress for {_PHASE_SECONDS:g} seconds")
            await self._await_news(0.1)

    async def _await_news(self, seconds: float) -> None:
        self._news.clear()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._news.wait(), seconds)

    def _plan(self, incident: Incident, reports: dict[Trainer, messages.Report]) -> planner.Plan:
        holdings = self._node.gates.holdings
        ranks = {
            member.number: planner.RankReport(
                member.rank, holdings[member.number], report.sums, member in incident.restarted
            )
            for member, report in reports.items()
        }
        barred = incident.barred or next(
            (m.protection.barred for m in incident.group if m.protection.barred), ""
        )
        try:
            return planner.plan(ranks, self._epoch, barred)
        except planner.Impossible as error:
            why = next((m.protection.no_snapshot for m in incident.group if m.protection.no_snapshot), "")
            raise MulliganError(f"{error} ({why})" if why else str(error)) from None

    async def _confirm(self, incident: Incident) -> None:
        """An error that may be the script's counts as recovered from only once the device has got past it.

        Likewise a replay that is to decide a case.
        """
        deadline = time.monotonic() + _CONFIRM_SECONDS
        for casualty in incident.casualties:
            shared = casualty.trainer.shared
            while casualty.failed.script_error and not (incident.script_error or time.monotonic() > deadline):
                if len(incident.casualties) > incident.handled:
                    raise _Disturbed
                if shared.step > casualty.step or (
                    shared.activity == lib.MG_IDLE and shared.dispatched == shared.tail
                ):
                    break
                await self._await_news(0.01)
        while len(incident.casualties) == incident.handled and (
            undecided := [case for case in incident.cases if case.cause is None]
        ):
            if incident.script_error or not any(member.alive for member in incident.group):
                raise _Moot
            await self._await_news(0.005)
            self._node.inquiries.review(undecided[0].group)
        if len(incident.casualties) > incident.handled:
            raise _Disturbed
