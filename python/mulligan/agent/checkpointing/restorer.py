"""Restores this node's processes from a checkpoint, one order at a time, and chooses their GPUs."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mulligan import criu
from mulligan.agent.checkpointing import process_tree
from mulligan.agent.checkpointing.process_tree import CriuThread, Operation, exit_pipe_name
from mulligan.agent.exit_watcher import ExitWatcher
from mulligan.agent.supervisor import Listener, Supervisor
from mulligan.agent.trainer import Attach, LocalTrainer, SharedFiles
from mulligan.checkpoints import builds, device_state
from mulligan.checkpoints.manifest import DEVICE, PROCESSES, SavedTrainer
from mulligan.checkpoints.store import Checkpoint, Choice, Store, number_of
from mulligan.errors import MulliganError, say
from mulligan.host import binding, disks
from mulligan.job.command import Command
from mulligan.job.machine import Machine
from mulligan.job.settings import Settings
from mulligan.job_folder import JobFolder
from mulligan.protocol import messages, orders
from mulligan.protocol.points import RecoveryPoints
from mulligan.undo.history import History


class _Withdrawn(Exception):
    """The restore was closed before its processes ran."""


class Restorer:
    store: Store
    job: str

    def __init__(
        self,
        settings: Settings,
        machine: Machine,
        supervisor: Supervisor,
        command: Command,
        criu_thread: CriuThread,
        operation: Operation,
        listener: Listener,
        history: History,
    ) -> None:
        self._settings, self._machine = settings, machine
        self._supervisor, self._command = supervisor, command
        self._criu_thread, self._operation, self._listener = criu_thread, operation, listener
        self._history, self._aside = history, JobFolder(settings.job_dir).rewound
        self.checked: Choice | None = None
        """The answer to the next Choose, if that is known."""
        self.find_copy: Callable[[orders.Choose], Choice | None] = lambda order: None
        """Returns a checkpoint from a buddy's memory, unless the one on disk is newer. It blocks."""
        self._chosen: Checkpoint | None = None
        self._waits: list[Callable[[], None]] = []
        """Each returns once the pids of some killed processes are free."""
        self._loaded: tuple[criu.Restored, dict[LocalTrainer, orders.PersistedRankState]] | None = None
        self._is_to_run = False

    def abandon(self) -> None:
        proxies = {each.proxy_pid for each in self._supervisor.trainers.values()}
        self._waits.append(self._command.kill(proxies))

    async def obey(self, order: orders.Order[Any]) -> object:
        if isinstance(order, orders.Clear):
            self._supervisor.discard()
            while self._waits:
                await self._criu_thread.call(self._waits.pop(0))
            await self._supervisor.await_proxies()
            return None
        if isinstance(order, orders.Choose):
            await self._supervisor.gpus.examine()
            chosen = await self._criu_thread.call(self._choose, order)
            if order.is_move and self._chosen:  # while the move can still be called off
                builds.check(self._chosen)
                builds.follow(self._chosen)
                self._assign(_trainers_of(self._chosen), self._chosen.manifest.retired)
            return chosen
        assert self._chosen
        builds.check(self._chosen)
        try:
            if isinstance(order, orders.Load):
                await self._load(self._chosen, order)
                return None
            return await self._run()
        except (OSError, MulliganError) as error:
            await self._operation.close()
            self._supervisor.discard()
            cause = error.strerror if isinstance(error, OSError) else error
            raise MulliganError(f"cannot resume {self._chosen.path}: {cause}") from None

    def _choose(self, order: orders.Choose) -> orders.Chosen:
        choice, self.checked = self.checked, None
        copy = None if choice else self.find_copy(order)
        choice = choice or copy or self.store.choose([self.job], at_most=order.at_most)
        self._chosen = choice.checkpoint
        path, manifest = choice.checkpoint.path, choice.checkpoint.manifest
        return orders.Chosen(
            path, number_of(path), manifest.step, manifest.part, choice.passed_over, bool(copy)
        )

    async def _load(self, checkpoint: Checkpoint, order: orders.Load) -> None:
        """Precondition: the node has no trainers."""
        disks.check_trusted(checkpoint.path.stat())
        builds.follow(checkpoint)
        saved = _trainers_of(checkpoint)
        lineups = self._place(saved, self._assign(saved, checkpoint.manifest.retired))
        tool, exit_watchers = await self._criu_thread.tool(), [ExitWatcher() for _ in saved]
        outside = {
            **self._command.streams,
            **{exit_pipe_name(n): each.theirs for n, each in enumerate(exit_watchers)},
        }
        images = checkpoint.path / PROCESSES
        if order.is_move:
            await self._criu_thread.call(self._history.take_over)
        else:
            await self._criu_thread.call(self._history.go_back, number_of(checkpoint.path), images)
        restoring = tool.restore(images, outside, self._command.group, self._aside, order.routes)
        await self._operation.whole.enter_async_context(self._supervisor.pauses.pause(()))
        restored = await self._operation.standstill.enter_async_context(self._hold(restoring))
        self._history.report(restored.rewound)
        for warning in process_tree.rewind_inputs(self._command.streams, checkpoint.manifest.inputs):
            say(warning)
        states = {}
        for each, gpus, exit_watcher, rank in zip(
            saved, lineups, exit_watchers, checkpoint.manifest.ranks, strict=True
        ):
            trainer = self._admit(each, gpus, exit_watcher, restored, each.number if order.is_move else 0)
            trainer.rank = rank.rank
            holdings = await self._criu_thread.call(self._fill, checkpoint, trainer, each, len(saved))
            states[trainer] = orders.PersistedRankState(
                holdings, each.barred, "", "", each.validated, each.next_validation, rank.step
            )
        self._loaded = restored, states

    @contextlib.asynccontextmanager
    async def _hold(
        self, restoring: contextlib.AbstractContextManager[criu.Restored]
    ) -> AsyncIterator[criu.Restored]:
        """The processes are killed unless they were told to run."""
        self._is_to_run = False
        with contextlib.suppress(_Withdrawn):
            async with self._criu_thread.enter(restoring) as restored:
                yield restored
                if not self._is_to_run:
                    self._supervisor.discard()
                    raise _Withdrawn

    async def _run(self) -> orders.Started:
        assert self._loaded
        (restored, states), self._loaded, self._is_to_run = self._loaded, None, True
        self._history.listen()
        await self._operation.standstill.aclose()
        self._command.adopt(restored.child, restored.root)
        for trainer, state in states.items():
            self._listener.admit(trainer, state)
            self._supervisor.watch(trainer)
        await self._operation.close()
        return orders.Started(tuple(trainer.number for trainer in states))

    def _assign(self, saved: Sequence[SavedTrainer], retired: Sequence[str]) -> Mapping[int, int]:
        gpus = self._supervisor.gpus
        healthy = gpus.healthy()
        used = {gpu: model for each in saved for gpu, model in each.models.items()}
        suspects = [gpu for gpu in healthy if self._machine.gpus[gpu] in retired]
        return assign_gpus(used, {gpu: gpus.model(gpu) for gpu in healthy}, suspects)

    def _place(self, saved: Sequence[SavedTrainer], assigned: Mapping[int, int]) -> list[list[int]]:
        gpus = self._supervisor.gpus
        healthy = gpus.healthy()
        for old, new in assigned.items():
            gpus.note_move(old, new)
        return [order_gpus(s.gpus, {gpu: assigned[gpu] for gpu in s.models}, healthy) for s in saved]

    def _admit(
        self,
        saved: SavedTrainer,
        gpus: list[int],
        exit_watcher: ExitWatcher,
        restored: criu.Restored,
        number: int,
    ) -> LocalTrainer:
        pid = restored.pids[saved.pid]
        files = SharedFiles(*(os.open(f"/proc/{pid}/fd/{each}", os.O_RDWR) for each in saved.descriptors))
        attach = Attach(pid, saved.arena, saved.device, gpus, saved.environment)
        trainer = self._supervisor.admit(attach, files, exit_watcher, number)
        trainer.is_named, trainer.world_size = saved.is_named, saved.world_size
        trainer.is_sharing = saved.is_sharing
        trainer.binding = binding.restore(saved.binding, pid)
        trainer.communicators = {slot: messages.Join(*member) for slot, member in saved.communicators.items()}
        return trainer

    def _fill(
        self, checkpoint: Checkpoint, trainer: LocalTrainer, saved: SavedTrainer, trainers: int
    ) -> RecoveryPoints:
        path, held = checkpoint.path / DEVICE, saved.holdings
        memory = self._settings.snapshot_memory // trainers
        if held.snapshot:
            held = replace(
                held, snapshot=device_state.load_snapshot(path, held.snapshot, trainer.pool, (), memory)
            )
        if held.point and saved.weights:
            kept = [held.snapshot] if held.snapshot else []
            trainer.preload = device_state.load_snapshot(path, saved.weights, trainer.pool, kept, memory)
            point = device_state.load_private(path, held.point, trainer.private_stores[held.point.store])
            held = replace(held, point=point)
        return held


def _trainers_of(checkpoint: Checkpoint) -> list[SavedTrainer]:
    return [SavedTrainer.decode(each) for each in checkpoint.manifest.trainers]


def assign_gpus(
    used: Mapping[int, str], healthy: Mapping[int, str], suspects: Collection[int]
) -> dict[int, int]:
    """From old indices to new. Both mappings give each GPU's model, or "" if that is not known.

    A GPU keeps its index where it can. One that failed before is taken only if there is no other.
    """
    if len(healthy) < len(used):
        raise MulliganError(f"the job needs {len(used)} GPUs, and {len(healthy)} healthy ones are visible")
    assigned: dict[int, int] = {}
    for suspects_too, any_index in ((False, False), (False, True), (True, False), (True, True)):
        for old in sorted(used.keys() - assigned.keys()):
            fitting = (
                new
                for new, model in healthy.items()
                if new not in assigned.values() and (any_index or new == old)
                if (suspects_too or new not in suspects) and (model == used[old] or not (model and used[old]))
            )
            if (new := next(fitting, None)) is not None:
                assigned[old] = new
    for old in used.keys() - assigned.keys():
        others = ", ".join(sorted(set(healthy.values())))
        raise MulliganError(f"the job chose its kernels for a {used[old]}, and none is left among: {others}")
    return assigned


def order_gpus(old: Sequence[int], used: Mapping[int, int], healthy: Sequence[int]) -> list[int]:
    """A trainer's GPUs by device number. The numbers of those that it uses are in its log, and must stay."""
    needed = max(map(old.index, used)) + 1
    if len(healthy) < needed:
        raise MulliganError(f"a rank uses device {needed - 1}, so it must see {needed} healthy GPUs")
    slots = old[: len(healthy)]
    kept = {gpu: gpu for gpu in slots if gpu in healthy and gpu not in used.values()} | dict(used)
    fillers = (gpu for gpu in healthy if gpu not in kept.values())
    return [kept[gpu] if gpu in kept else next(fillers) for gpu in slots]
