"""The coordinator of one job: its ranks, its faults and its recoveries."""

import asyncio
import contextlib
import json
import signal
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

from mulligan import messages
from mulligan.agent import environment
from mulligan.agent.inquiries import Case
from mulligan.agent.node import Node
from mulligan.agent.trainer import Trainer
from mulligan.checkpoints.device_state import Piece
from mulligan.checkpoints.shelf import Choice
from mulligan.coordinator import migration, views
from mulligan.coordinator.checkpointer import Checkpointer, Request
from mulligan.coordinator.injections import Injections
from mulligan.coordinator.journal import Journal
from mulligan.coordinator.recovery import Recoveries
from mulligan.coordinator.restorer import Restorer
from mulligan.coordinator.rewinds import Rewinds
from mulligan.coordinator.tree import Freezer, Tree
from mulligan.errors import MulliganError, say
from mulligan.faults import SILENT, Fault
from mulligan.machine import Machine
from mulligan.settings import Settings

_PROTECTION_SECONDS = 0.5


class Job:
    """Lives on one event loop. Leaving `async with` ends every proxy."""

    def __init__(self, settings: Settings, machine: Machine, journal: Journal, tree: Tree) -> None:
        self._settings, self._machine, self._journal, self._tree = settings, machine, journal, tree
        self.stopped: asyncio.Future[MulliganError] = asyncio.get_running_loop().create_future()
        """The reason, once the job must end."""
        self.is_ending = False
        """Set before the command's processes are killed, whose deaths are then no news."""
        self._preemption: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._injections = Injections(len(machine.gpus) - len(machine.spares))
        self._totals: dict[int, dict[str, int]] = {}
        self._steps = 0

    async def __aenter__(self) -> "Job":
        for fault in self._settings.faults:
            self._injections.add(fault, ())
        settings, journal, tree = self._settings, self._journal, self._tree
        self._node = node = Node(settings, self._machine, self)
        self._recoveries = recoveries = Recoveries(
            settings, node, journal, self.stop, self._on_recovered, self._rescue
        )
        self._freezer = freezer = Freezer(
            self._on_no_criu, bool(settings.checkpoint_every or settings.checkpoint_on)
        )
        self._checkpointer = Checkpointer(settings, node, recoveries, tree, freezer, journal, self.stop)
        restorer = Restorer(settings, self._machine, node, recoveries, tree, freezer)
        self._rewinds = Rewinds(
            settings, node, recoveries, self._checkpointer, restorer, tree, freezer, journal, self.stop
        )
        if settings.require_protection:
            self._in_background(self._watch_protection())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._freezer.close()
        for part in (self._recoveries, self._checkpointer, self._rewinds):
            part.cancel()
        await self._node.close()
        if not self.stopped.done():
            for fault in self._injections.pending.values():
                self.note("missed", fault=str(fault))
                say(f"the fault {fault} never struck: the job did not get there")

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        return environment.for_job(base, self._settings, self._machine)

    def status(self) -> dict[str, Any]:
        trainers = sorted(self._node.trainers.values(), key=lambda trainer: trainer.rank)
        checkpointer = self._checkpointer
        state = "running" if trainers or self._totals else "starting"
        return {
            "state": "recovering" if self._recoveries.is_active or self._rewinds.is_restoring else state,
            "checkpoint_step": checkpointer.step,
            "checkpoint_progress": checkpointer.progress.share() if checkpointer.is_writing else None,
            "recoveries": self._recoveries.count,
            "ranks": [views.rank_status(self._node, self._machine, trainer) for trainer in trainers],
        }

    def read_log(self, rank: int, whole: bool) -> dict[str, Any]:
        return views.read_log(self._node, self._trainer(rank), whole)

    async def checkpoint(self, suspend: bool) -> dict[str, Any]:
        return await self._checkpointer.take(Request("on request", suspend))

    async def migrate(self, rank: int, gpu: int | None) -> dict[str, Any]:
        move = await migration.migrate(
            self._node, self._recoveries, self._trainer(rank), gpu, self._checkpointer.lock
        )
        self.note("migrated", ranks=[rank], **{name: value for name, value in move.items() if name != "rank"})
        say(f"rank {rank} has moved to GPU {move['gpu']}, where sums may round differently")
        return move

    def resume(self, choice: Choice) -> None:
        self._rewinds.resume(choice)

    def preempt(self, name: str, otherwise: Callable[[], None]) -> None:
        """Suspends the job for a signal. `otherwise` passes the signal on."""

        async def suspend() -> None:
            say(f"{name}: suspending the job")
            while self._rewinds.is_restoring:
                await asyncio.sleep(0.05)
            try:
                await self._checkpointer.take(Request(f"on {name}", suspend=True))
            except MulliganError as error:
                say(f"{error}; the command gets the signal")
                otherwise()

        if self._preemption is None or self._preemption.done():
            self._preemption = self._in_background(suspend())

    @property
    def may_outlast_command(self) -> bool:
        """For any thread."""
        return self._rewinds.is_possible

    async def outlasts_command(self, code: int) -> bool:
        """The command has exited. Either the job is rewound, or its last checkpoint is finished first."""
        self._rewinds.on_command_exit(code)
        if self._rewinds.is_restoring:
            return True
        async with self._checkpointer.lock:
            return False

    def inject(self, fault: Fault) -> None:
        self._injections.add(fault, self._node.trainers.values())

    def summary(self) -> dict[str, Any]:
        return {
            "steps": self._steps,
            "ranks": [{"rank": rank, **self._totals[rank]} for rank in sorted(self._totals)],
        }

    # What the agent tells the coordinator.

    def note(self, event: str, **fields: object) -> None:
        self._journal.write(event, **fields)
        if event == "unprotected":
            self._lapse("this job can no longer be recovered", str(fields["reason"]))

    def stop(self, reason: str | MulliganError) -> None:
        if not self.stopped.done():
            if isinstance(reason, str):
                for trainer in self._node.trainers.values():
                    self._keep_calls(trainer)
            self.stopped.set_result(MulliganError(reason) if isinstance(reason, str) else reason)

    def on_exit(self, trainer: Trainer) -> None:
        if not (self.stopped.done() or self.is_ending):
            if trainer.wait_status not in (None, 0, signal.SIGKILL):
                self._keep_calls(trainer)
            self._rewinds.on_exit(trainer)

    def on_warning(self) -> None:
        self._checkpointer.warn()

    def on_named(self, trainer: Trainer) -> None:
        self._check_injections()
        self._injections.arm(trainer)

    def on_proxy(self, trainer: Trainer) -> None:
        self._injections.arm(trainer)
        self._recoveries.on_proxy(trainer)

    def on_ended(self, trainer: Trainer) -> None:
        self._recoveries.verdicts.forget(trainer)
        if self._rewinds.is_restoring:  # it comes back, with its counts
            return
        totals = self._totals.setdefault(trainer.rank, {"calls": 0, "round_trips": 0})
        totals["calls"] += trainer.shared.calls
        totals["round_trips"] += trainer.shared.round_trips
        self._steps = max(self._steps, trainer.shared.steps_logged)
        self._checkpointer.steps_done = self._steps

    def on_fault(self, trainer: Trainer, failed: messages.Failed) -> None:
        if self._is_recoverable:
            self._recoveries.on_fault(trainer, failed)

    def on_case(self, case: Case) -> None:
        if self._is_recoverable:
            self._recoveries.inquire(case)

    def on_straggler(self, trainer: Trainer) -> None:
        gpu, factor = trainer.gpus_in_use[0], round(trainer.protection.slowness or 0, 2)
        self.note("straggler", ranks=[trainer.rank], step=trainer.shared.step, gpu=gpu, slowness=factor)
        say(
            f"rank {trainer.rank} is a straggler: GPU {gpu} takes {factor:.1f} times as long as its peers"
            " over the same work"
        )
        if self._settings.move_stragglers:
            self._in_background(self._move_straggler(trainer.rank, gpu))

    def on_message(self, trainer: Trainer, message: object) -> None:
        if isinstance(message, messages.Struck):
            if fault := self._injections.struck(message.fault):
                self.note("injected", fault=str(fault), ranks=[trainer.rank], step=message.step)
                if fault.kind in SILENT:  # only the journal is told: it must be found like any other
                    for each in self._node.trainers.values():
                        self._injections.arm(each)
                    return
                self._recoveries.verdicts.on_struck(trainer, fault.kind, message.step)
                if fault.kind == "trainer":
                    trainer.lifeline.kill()
        elif isinstance(message, messages.Arrival):
            self._check_injections()
            self._check_protection()
        else:
            self._recoveries.on_reply(trainer, message)

    @property
    def _is_recoverable(self) -> bool:
        return not (self.stopped.done() or self._rewinds.is_restoring or self._checkpointer.has_suspended)

    def _in_background(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda task: task.cancelled() or task.result())
        return task

    async def _move_straggler(self, rank: int, gpu: int) -> None:
        try:
            await self._recoveries.calm()
            await self.migrate(rank, None)
        except MulliganError as error:
            say(f"{error}; the job goes on")
        else:
            self._node.gpus.retire(gpu, "is slow")

    def _trainer(self, rank: int) -> Trainer:
        ranks = {trainer.rank: trainer for trainer in self._node.trainers.values()}
        if rank not in ranks:
            known = (
                f"its ranks are {', '.join(map(str, sorted(ranks)))}"
                if ranks
                else "no process is using a GPU"
            )
            raise MulliganError(f"there is no rank {rank} in this job; {known}")
        return ranks[rank]

    def _keep_calls(self, trainer: Trainer) -> None:
        """The log goes with its trainer, and its last step is the best account of what went wrong."""
        with contextlib.suppress(OSError, ValueError):
            calls = views.read_log(self._node, trainer, whole=False)
            (self._settings.job_dir / f"calls.{trainer.rank}.json").write_text(json.dumps(calls))

    def _on_no_criu(self, error: MulliganError) -> None:
        if not self.is_ending:
            self.note("no_checkpoints", reason=str(error))
            what = "no checkpoints, so a killed trainer or a lost GPU with no spare ends the job"
            if self._settings.checkpoint_every or self._settings.checkpoint_on:
                self._lapse(what, str(error))
            else:
                say(f"{what}: {error}")

    def _lapse(self, what: str, reason: str) -> None:
        if self._settings.require_protection:
            self.stop(MulliganError(f"stopped by --require-protection: {what}: {reason}"))
        else:
            say(f"{what}: {reason}")

    def _check_protection(self) -> None:
        if self._settings.require_protection and not (
            self._recoveries.is_active or self._rewinds.is_restoring
        ):
            for trainer in self._node.trainers.values():
                if trainer.alive and (reason := views.lapse_of(self._node, trainer)):
                    self._lapse(f"rank {trainer.rank} could not be recovered", reason)

    async def _watch_protection(self) -> None:
        """For the time between optimizer steps."""
        while not self.is_ending:
            self._check_protection()
            await asyncio.sleep(_PROTECTION_SECONDS)

    async def _rescue(
        self, reason: str, frozen: Sequence[Trainer], weights: Mapping[Trainer, Sequence[Piece]]
    ) -> None:
        await self._checkpointer.take(Request(reason, True, frozen, weights))

    def _on_recovered(self) -> None:
        self._injections.recovered(self._node.trainers.values())

    def _check_injections(self) -> None:
        try:
            for fault in self._injections.pending.values():
                self._injections.check_rank(fault, self._node.trainers.values())
        except MulliganError as error:
            self.stop(str(error))
