"""A job of one node, whose agent and coordinator share a process."""

import asyncio
from collections.abc import Callable, Mapping

from mulligan.agent import environment
from mulligan.agent.checkpointing.process_tree import Tree
from mulligan.agent.node import Node
from mulligan.agent.trainer import LocalTrainer
from mulligan.checkpoints.store import Choice, Store
from mulligan.coordinator.coordinator import Coordinator
from mulligan.coordinator.hosts import Hosts
from mulligan.job.job_folder import JobFolder
from mulligan.job.journal import Journal
from mulligan.job.machine import Machine
from mulligan.job.settings import Settings
from mulligan.protocol import orders


class Job(Coordinator):
    """Leaving `async with` ends every proxy."""

    def __init__(self, settings: Settings, machine: Machine, journal: Journal, tree: Tree) -> None:
        self._machine, self._tree = machine, tree
        self._node = Node(settings, machine, tree, self)
        super().__init__(settings, journal, Hosts(self._node), len(machine.gpus) - len(machine.spares))

    async def __aenter__(self) -> "Job":
        settings = self._settings
        for fault in settings.faults:
            self.inject(fault)
        store = Store(settings.checkpoint_dir or JobFolder(settings.job_dir).checkpoints)
        self._node.keep_in(store, settings.job)
        self._node.listen_for_shims()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.end()
        await self._node.close()

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        return environment.for_job(base, self._settings, self._machine)

    def resume(self, choice: Choice) -> None:
        self._node.restorer.checked = choice
        self._rewinds.resume()

    def preempt(self, name: str, otherwise: Callable[[], None]) -> None:
        """Suspends the job for a signal. `otherwise` passes the signal on."""

        def pass_on(task: asyncio.Task[bool]) -> None:
            if not (task.cancelled() or task.result()):
                otherwise()

        before = self._preemption
        if (task := self.suspend_on(name)) is not before:
            task.add_done_callback(pass_on)

    @property
    def may_outlast_command(self) -> bool:
        """For any thread."""
        return self._rewinds.is_possible

    async def outlasts_command(self, code: int) -> bool:
        """The command has exited. Either the job is rewound, or its last checkpoint is finished first."""
        for trainer in list(self._node.supervisor.trainers.values()):
            trainer.exit_watcher.check()
        if self._tree.ending_signal is None:
            self._rewinds.on_command_exit(code)
        if self._rewinds.is_restoring:
            return True
        async with self._checkpointer.lock:
            return False

    def on_attach(self, trainer: LocalTrainer, standing: orders.PersistedRankState) -> None:
        self.admit(trainer, standing)

    def on_news(self, trainer: LocalTrainer, epoch: int, message: object) -> None:
        self.hear(trainer, epoch, message)
