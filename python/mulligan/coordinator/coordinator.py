"""The coordinator of one job: its ranks, its faults and its recoveries."""

import asyncio
import signal
from collections.abc import Coroutine, Iterable, Mapping
from typing import Any, TypeVar

from mulligan.coordinator import status
from mulligan.coordinator.checkpointing import contents
from mulligan.coordinator.checkpointing.checkpointer import Checkpointer, Request
from mulligan.coordinator.checkpointing.rewinds import Loss, Rewinds
from mulligan.coordinator.hosts import Hosts
from mulligan.coordinator.injections import Injections
from mulligan.coordinator.recovery import migration
from mulligan.coordinator.recovery.incident import Incident
from mulligan.coordinator.recovery.recoveries import Recoveries
from mulligan.coordinator.referee import Referee
from mulligan.coordinator.sdc.triage import Suspicion
from mulligan.errors import MulliganError, say
from mulligan.job.faults import SILENT, Fault
from mulligan.job.journal import Journal
from mulligan.job.settings import Settings
from mulligan.protocol import messages, orders
from mulligan.protocol.trainer import Trainer

_PROTECTION_SECONDS = 0.5
Result = TypeVar("Result")


class Coordinator:
    """Lives on one event loop, from `begin` to `end`."""

    def __init__(self, settings: Settings, journal: Journal) -> None:
        self._settings, self._journal = settings, journal
        self.stopped: asyncio.Future[MulliganError] = asyncio.get_running_loop().create_future()
        """The reason, once the job must end."""
        self.is_ending = False
        """Set before the command's processes are killed, whose deaths are then no news."""
        self._preemption: asyncio.Task[bool] | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._totals: dict[int, dict[str, int]] = {}
        self._steps = 0

    def begin(self, referee: Referee, hosts: Hosts, gpus: int) -> None:
        """`gpus` are those that the job may use."""
        settings, journal = self._settings, self._journal
        self._referee, self._hosts, self._injections = referee, hosts, Injections(gpus)
        self._recoveries = recoveries = Recoveries(
            settings,
            referee,
            hosts,
            journal,
            self.stop,
            self._on_recovered,
            self._emergency_checkpoint,
            self._rewind,
        )
        self._checkpointer = Checkpointer(settings, referee, recoveries, hosts, journal, self.stop)
        self._rewinds = Rewinds(settings, referee, recoveries, self._checkpointer, hosts, journal, self.stop)
        if settings.require_protection:
            self._in_background(self._watch_protection())

    def end(self) -> None:
        for part in (self._recoveries, self._checkpointer, self._rewinds):
            part.cancel()
        self._referee.close()
        if not self.stopped.done():
            for fault in self._injections.pending.values():
                self.note("missed", fault=str(fault))
                say(f"the fault {fault} never struck: the job did not get there")

    def status(self) -> dict[str, Any]:
        checkpointer, ranks = self._checkpointer, status.ranks_status(self._referee)
        state = "running" if ranks or self._totals else "starting"
        shares = [host.progress for host in self._hosts.seats if checkpointer.is_writing]
        return {
            "state": "recovering" if self._recoveries.is_active or self._rewinds.is_restoring else state,
            "checkpoint_step": checkpointer.step,
            "checkpoint_progress": min((share for share in shares if share is not None), default=None),
            "recoveries": self._recoveries.count,
            "ranks": ranks,
        }

    async def read_log(self, rank: int, whole: bool) -> Mapping[str, Any]:
        trainer = self._trainer(rank)
        order = orders.ReadLog(trainer.number, self._referee.starts_of(trainer), whole)
        return (await trainer.host.ask(order)).fields

    async def checkpoint(self, suspend: bool) -> dict[str, Any]:
        return await self._checkpointer.take(Request("on request", suspend))

    async def migrate(self, rank: int, gpu: int | None) -> dict[str, Any]:
        move = await migration.migrate(
            self._referee, self._recoveries, self._trainer(rank), gpu, self._checkpointer.lock
        )
        self.note("migrated", ranks=[rank], **{name: value for name, value in move.items() if name != "rank"})
        say(f"rank {rank} has moved to GPU {move['gpu']}, where sums may round differently")
        return move

    async def migrate_node(self, name: str, rank: int | None) -> dict[str, Any]:
        host, target = self._hosts.plan_move(name, None if rank is None else self._trainer(rank).host)
        move = await migration.migrate_node(
            self._referee, self._recoveries, host, target, self._checkpointer.lock
        )
        self.note("migrated", **move)
        return move

    def suspend_on(self, name: str) -> asyncio.Task[bool]:
        """For a signal. Gives False if that must be passed on to the command."""

        async def suspend() -> bool:
            say(f"{name}: suspending the job")
            while self._rewinds.is_restoring:
                await asyncio.sleep(0.05)
            try:
                await self._checkpointer.take(Request(f"on {name}", suspend=True))
            except MulliganError as error:
                say(f"{error}; the command gets the signal")
                return False
            return True

        if self._preemption is None or (self._preemption.done() and not self._checkpointer.has_suspended):
            self._preemption = self._in_background(suspend())
        return self._preemption

    def inject(self, fault: Fault) -> None:
        self._injections.add(fault, self._referee.trainers.values())

    def summary(self) -> dict[str, Any]:
        return {
            "steps": self._steps,
            "ranks": [{"rank": rank, **self._totals[rank]} for rank in sorted(self._totals)],
        }

    # What the referee and the nodes tell the coordinator.

    def note(self, event: str, **fields: object) -> None:
        self._journal.write(event, **fields)
        if event == "unprotected":
            self._lapse("this job can no longer be recovered", str(fields["reason"]))

    def stop(self, reason: str | MulliganError) -> None:
        if not self.stopped.done():
            if isinstance(reason, str):
                for trainer in self._referee.trainers.values():
                    self._keep_calls(trainer)
            self.stopped.set_result(MulliganError(reason) if isinstance(reason, str) else reason)

    def on_exit(self, trainer: Trainer, was_told: bool) -> None:
        if not (self.stopped.done() or self.is_ending):
            if trainer.wait_status not in (None, 0, signal.SIGKILL):
                self._keep_calls(trainer)
            if not was_told:
                self._rewinds.on_exit(trainer)

    def on_warning(self) -> None:
        self._checkpointer.warn()

    def on_named(self, trainer: Trainer) -> None:
        self._check_injections()
        self._injections.arm(trainer)

    def on_ended(self, trainer: Trainer) -> None:
        self._recoveries.forget(trainer)
        if self._rewinds.is_restoring:  # it comes back, with its counts
            return
        totals = self._totals.setdefault(trainer.rank, {"calls": 0, "round_trips": 0})
        totals["calls"] += trainer.shared.calls
        totals["round_trips"] += trainer.shared.round_trips
        self._steps = max(self._steps, trainer.shared.iterations_logged)
        self._checkpointer.steps_done = self._steps

    def on_fault(self, trainer: Trainer, failed: messages.Failed) -> None:
        if self._is_recoverable:
            self._recoveries.on_fault(trainer, failed)

    def on_suspicion(self, suspicion: Suspicion) -> None:
        if self._is_recoverable:
            self._recoveries.investigate(suspicion)

    def on_straggler(self, trainer: Trainer) -> None:
        gpu, factor = trainer.gpus_in_use[0], round(trainer.protection.slowness or 0, 2)
        self.note("straggler", ranks=[trainer.rank], step=trainer.shared.iteration, gpu=gpu, slowness=factor)
        say(
            f"rank {trainer.rank} is a straggler: GPU {gpu} takes {factor:.1f} times as long as its peers"
            " over the same work"
        )
        if self._settings.move_stragglers:
            self._in_background(self._move_straggler(trainer, gpu))

    def on_message(self, trainer: Trainer, message: object) -> None:
        if isinstance(message, messages.Struck):
            if fault := self._injections.struck(message.fault):
                self.note("injected", fault=str(fault), ranks=[trainer.rank], step=message.step)
                if fault.kind in SILENT:  # no recovery may follow, to let the next one strike
                    for each in self._referee.trainers.values():
                        self._injections.arm(each)
        elif isinstance(message, orders.GpuAvailable):
            self._in_background(self._move(trainer.rank))
        elif isinstance(message, messages.Arrival):
            if self._referee.group_of([trainer])[0] is trainer:  # once a meeting
                self._check_injections()
            self._check_protection([trainer])
        else:
            self._recoveries.on_reply(trainer, message)

    @property
    def _is_recoverable(self) -> bool:
        return not (self.stopped.done() or self._rewinds.is_restoring or self._checkpointer.has_suspended)

    def _in_background(self, work: Coroutine[None, None, Result]) -> asyncio.Task[Result]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda task: task.cancelled() or task.result())
        return task

    async def _move(self, rank: int) -> bool:
        try:
            await self._recoveries.calm()
            await self.migrate(rank, None)
        except MulliganError as error:
            say(f"{error}; the job goes on")
            return False
        return True

    async def _move_straggler(self, trainer: Trainer, gpu: int) -> None:
        if await self._move(trainer.rank):
            trainer.host.order(orders.RetireGpu(gpu, "is slow"))

    def _trainer(self, rank: int) -> Trainer:
        ranks = {trainer.rank: trainer for trainer in self._referee.trainers.values()}
        if rank not in ranks:
            known = (
                f"its ranks are {', '.join(map(str, sorted(ranks)))}"
                if ranks
                else "no process is using a GPU"
            )
            raise MulliganError(f"there is no rank {rank} in this job; {known}")
        return ranks[rank]

    def _keep_calls(self, trainer: Trainer) -> None:
        trainer.host.order(orders.KeepCalls(trainer.number, self._referee.starts_of(trainer)))

    def on_no_criu(self, reason: str) -> None:
        is_news, self._checkpointer.is_unavailable = not self._checkpointer.is_unavailable, True
        if is_news and not self.is_ending:
            self.note("no_checkpoints", reason=reason)
            what = "no checkpoints, so a killed trainer or a lost GPU with no spare ends the job"
            if self._settings.checkpoint_every or self._settings.checkpoint_on:
                self._lapse(what, reason)
            else:
                say(f"{what}: {reason}")

    def _lapse(self, what: str, reason: str) -> None:
        if self._settings.require_protection:
            self.stop(MulliganError(f"stopped by --require-protection: {what}: {reason}"))
        else:
            say(f"{what}: {reason}")

    def _check_protection(self, trainers: Iterable[Trainer]) -> None:
        if self._settings.require_protection and not (
            self._recoveries.is_active or self._rewinds.is_restoring
        ):
            for trainer in trainers:
                if trainer.alive and (reason := status.lapse_of(self._referee, trainer)):
                    self._lapse(f"rank {trainer.rank} could not be recovered", reason)

    async def _watch_protection(self) -> None:
        """For the time between optimizer steps."""
        while not self.is_ending:
            self._check_protection(self._referee.trainers.values())
            await asyncio.sleep(_PROTECTION_SECONDS)

    async def _emergency_checkpoint(self, reason: str, incident: Incident, weights: contents.Weights) -> None:
        saved = await self._checkpointer.take(Request(reason, not incident.dead_end, incident.group, weights))
        if incident.dead_end:
            raise MulliganError(
                f"`mulligan export` gives the state of step {saved['step']}, from {saved['path']}"
            )

    def _rewind(self, incident: Incident) -> bool:
        last, why = incident.failures[-1], incident.dead_end
        loss = Loss(
            "damage" if last.failed.kind == "damage" else "unproven", [last.trainer.rank], last.step, why, why
        )
        return self._rewinds.is_possible and self._rewinds.go_back(loss)

    def _on_recovered(self) -> None:
        self._injections.recovered(self._referee.trainers.values())

    def _check_injections(self) -> None:
        try:
            for fault in self._injections.pending.values():
                self._injections.check_rank(fault, self._referee.trainers.values())
        except MulliganError as error:
            self.stop(str(error))
