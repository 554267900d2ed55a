"""The coordinator of one job: its ranks, its faults and its recoveries."""

import asyncio
from collections.abc import Mapping
from typing import Any

from mulligan import messages
from mulligan.agent import environment
from mulligan.agent.node import Node
from mulligan.agent.trainer import Trainer
from mulligan.coordinator import views
from mulligan.coordinator.injections import Injections
from mulligan.coordinator.journal import Journal
from mulligan.coordinator.recovery import Recoveries
from mulligan.errors import MulliganError, say
from mulligan.faults import Fault
from mulligan.machine import Machine
from mulligan.settings import Settings


class Job:
    """Lives on one event loop. Leaving `async with` ends every proxy."""

    def __init__(self, settings: Settings, machine: Machine, journal: Journal) -> None:
        self._settings, self._machine, self._journal = settings, machine, journal
        self.stopped: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """The reason, once the job must end."""
        self._injections = Injections(len(machine.gpus) - len(machine.spares))
        self._totals: dict[int, dict[str, int]] = {}
        self._steps = 0

    async def __aenter__(self) -> "Job":
        for fault in self._settings.faults:
            self._injections.add(fault, ())
        self._node = Node(self._settings, self._machine, self)
        self._recoveries = Recoveries(
            self._settings, self._node, self._journal, self.stop, self._on_recovered
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        self._recoveries.cancel()
        await self._node.close()
        if not self.stopped.done():
            for fault in self._injections.pending.values():
                self.note("missed", fault=str(fault))
                say(f"the fault {fault} never struck: the job did not get there")

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        return environment.for_job(base, self._settings, self._machine)

    def status(self) -> dict[str, Any]:
        trainers = sorted(self._node.trainers.values(), key=lambda trainer: trainer.rank)
        state = "running" if trainers or self._totals else "starting"
        return {
            "state": "recovering" if self._recoveries.is_active else state,
            "recoveries": self._recoveries.count,
            "ranks": [views.rank_status(self._node, self._machine, trainer) for trainer in trainers],
        }

    def read_log(self, rank: int, whole: bool) -> dict[str, Any]:
        ranks = {trainer.rank: trainer for trainer in self._node.trainers.values()}
        if rank not in ranks:
            known = (
                f"its ranks are {', '.join(map(str, sorted(ranks)))}"
                if ranks
                else "no process is using a GPU"
            )
            raise MulliganError(f"there is no rank {rank} in this job; {known}")
        return views.read_log(self._node, ranks[rank], whole)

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
            say(f"this job can no longer be recovered: {fields['reason']}")

    def stop(self, reason: str) -> None:
        if not self.stopped.done():
            self.stopped.set_result(reason)

    def on_named(self, trainer: Trainer) -> None:
        self._check_injections()
        self._injections.arm(trainer)

    def on_proxy(self, trainer: Trainer) -> None:
        self._injections.arm(trainer)
        self._recoveries.on_proxy(trainer)

    def on_ended(self, trainer: Trainer) -> None:
        self._recoveries.verdicts.forget(trainer)
        totals = self._totals.setdefault(trainer.rank, {"calls": 0, "round_trips": 0})
        totals["calls"] += trainer.shared.calls
        totals["round_trips"] += trainer.shared.round_trips
        self._steps = max(self._steps, trainer.shared.steps_logged)

    def on_fault(self, trainer: Trainer, failed: messages.Failed) -> None:
        if not self.stopped.done():
            self._recoveries.on_fault(trainer, failed)

    def on_message(self, trainer: Trainer, message: object) -> None:
        if isinstance(message, messages.Struck):
            if fault := self._injections.struck(message.fault):
                self.note("injected", fault=str(fault), ranks=[trainer.rank], step=message.step)
                self._recoveries.verdicts.on_struck(trainer, fault.kind, message.step)
        elif isinstance(message, messages.Arrival):
            self._check_injections()
        else:
            self._recoveries.on_reply(trainer, message)

    def _on_recovered(self) -> None:
        self._injections.recovered(self._node.trainers.values())

    def _check_injections(self) -> None:
        try:
            for fault in self._injections.pending.values():
                self._injections.check_rank(fault, self._node.trainers.values())
        except MulliganError as error:
            self.stop(str(error))
