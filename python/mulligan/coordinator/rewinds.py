"""Goes back to the last checkpoint when a trainer has been killed."""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Coroutine

from mulligan.agent.node import Node
from mulligan.agent.trainer import Trainer
from mulligan.checkpoints.shelf import Choice
from mulligan.coordinator.checkpointer import Checkpointer
from mulligan.coordinator.journal import Journal
from mulligan.coordinator.outcome import Outcome
from mulligan.coordinator.recovery import Recoveries, Relaunch
from mulligan.coordinator.restorer import Restorer
from mulligan.coordinator.tree import Freezer, Tree
from mulligan.errors import MulliganError, say
from mulligan.settings import Settings

MOST_REWINDS = 3
"""To checkpoints of one step. A script that runs out of memory will do so again."""


class Rewinds:
    def __init__(
        self,
        settings: Settings,
        node: Node,
        recoveries: Recoveries,
        checkpointer: Checkpointer,
        restorer: Restorer,
        tree: Tree,
        freezer: Freezer,
        journal: Journal,
        stop: Callable[[MulliganError], None],
    ) -> None:
        self._settings, self._node, self._recoveries = settings, node, recoveries
        self._checkpointer, self._restorer, self._tree, self._freezer = checkpointer, restorer, tree, freezer
        self._journal, self._stop = journal, stop
        self._task: asyncio.Task[None] | None = None
        self.is_restoring = False
        """From the loss of the processes until they run again."""
        self._steps: list[int] = []
        self._unexplained: tuple[int, int] | None = None
        """The rank and step of a trainer that counts as killed only if the command dies of it.

        Either it was reaped before its status could be read, or it may be a helper that the script has ended.
        """

    @property
    def is_possible(self) -> bool:
        return self._checkpointer.step is not None or self._checkpointer.is_writing

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    def resume(self, choice: Choice) -> None:
        self._begin(self._resume(choice))

    def on_exit(self, trainer: Trainer) -> None:
        """Only the first to die counts: a launcher kills the others once one has failed."""
        others = [other for other in self._node.group_of([trainer]) if other is not trainer]
        if any(other.wait_status for other in others):
            return
        status = trainer.wait_status
        if status is not None and not (os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGKILL):
            return
        if status is not None and (others or trainer.shared.steps_logged):
            self._on_killed(trainer.rank, trainer.shared.step)
        else:
            self._unexplained = trainer.rank, trainer.shared.step

    def on_command_exit(self, code: int) -> None:
        for trainer in list(self._node.trainers.values()):
            trainer.lifeline.check()
        if self._unexplained and code == 128 + signal.SIGKILL:
            self._on_killed(*self._unexplained)

    def _on_killed(self, rank: int, step: int) -> None:
        self._unexplained = None
        if self.is_restoring or self._tree.ending_signal or self._checkpointer.has_suspended:
            return
        self._journal.write(
            "fault", fault="trainer", ranks=[rank], step=step, detail="its process was killed"
        )
        loss = f"rank {rank}'s trainer was killed in step {step}"
        if not self.is_possible:
            say(f"{loss}, and there is no checkpoint to go back to (see --checkpoint-every)")
            return
        say(f"{loss}; the job goes back to its last checkpoint")
        self.cancel()
        self.is_restoring = True
        # At once, before the launcher has seen it.
        gone = self._tree.kill({each.proxy.pid for each in self._node.trainers.values() if each.proxy})
        self._recoveries.abandon()
        self._checkpointer.interval.note_failure(time.monotonic())
        self._begin(self._rewind(rank, step, loss, gone))

    def _begin(self, work: Coroutine[None, None, None]) -> None:
        async def guarded() -> None:
            try:
                await work
            except MulliganError as error:
                self._stop(error)

        self.is_restoring = True
        self._task = asyncio.create_task(guarded())
        self._task.add_done_callback(lambda task: task.cancelled() or task.result())

    async def _resume(self, choice: Choice) -> None:
        start = time.monotonic()
        async with self._checkpointer.lock:
            relaunch = await self._restore(choice)
        await relaunch
        path, step = choice.checkpoint.path, choice.checkpoint.manifest.step
        seconds = time.monotonic() - start
        self._journal.write("resumed", path=str(path), step=step, source="disk", seconds=round(seconds, 4))
        say(f"resumed in step {step} from {path} in {seconds:.2f} s")

    async def _rewind(self, rank: int, step: int, loss: str, gone: Callable[[], None]) -> None:
        start = time.monotonic()
        try:
            async with self._checkpointer.lock:  # one that is being written is the best there is
                self._checkpointer.drop_pending()
                self._node.discard()
                self._recoveries.count_one()
                await self._freezer.call(gone)
                choice = await self._freezer.call(self._checkpointer.shelf.choose, [self._settings.job])
                first = choice.checkpoint.manifest.step
                if self._steps.count(first) == MOST_REWINDS:
                    raise MulliganError(
                        f"it has gone back to step {first} {MOST_REWINDS} times; is the host out of memory?"
                    )
                self._steps = [*self._steps[-MOST_REWINDS:], first]
                await self._node.await_proxies()
                relaunch = await self._restore(choice)
        except MulliganError as error:
            raise MulliganError(f"{loss}, and the job cannot be rewound: {error}") from None
        restored = time.monotonic() - start
        phases = {"restore": restored, **await relaunch}
        reason, replayed, seconds = (
            str(choice.checkpoint.path),
            max(step - first + 1, 1),
            time.monotonic() - start,
        )
        self._recoveries.note_recovered(
            Outcome("trainer", [rank], step, "disk", reason, replayed, 0, seconds, phases)
        )

    async def _restore(self, choice: Choice) -> Relaunch:
        for path, problem in choice.passed_over.items():
            self._checkpointer.damaged.add(path)
            self._journal.write("checkpoint_damaged", path=str(path), reason=problem)
            say(f"{problem}; an older checkpoint is used")
        relaunch = await self._restorer.restore(choice.checkpoint)
        self._checkpointer.continue_from(choice.checkpoint.manifest.step)
        self.is_restoring = False
        return relaunch
