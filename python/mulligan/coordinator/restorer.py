"""Brings a job back from a checkpoint: CRIU restores the processes, and a recovery gives them proxies."""

import os
from collections.abc import Sequence
from dataclasses import replace

from mulligan import criu, messages
from mulligan.agent.lifeline import Lifeline
from mulligan.agent.node import Node
from mulligan.agent.trainer import Attach, SharedFiles, Trainer
from mulligan.checkpoints import builds, codec, device_state, inputs
from mulligan.checkpoints.manifest import DEVICE, PROCESSES, SavedTrainer
from mulligan.checkpoints.stored import Checkpoint
from mulligan.coordinator import placement
from mulligan.coordinator.recovery import Recoveries, Relaunch
from mulligan.coordinator.tree import Freezer, Tree, lifeline_name
from mulligan.errors import MulliganError, say
from mulligan.job_folder import JobFolder
from mulligan.machine import Machine
from mulligan.points import Holdings
from mulligan.settings import Settings


class Restorer:
    def __init__(
        self,
        settings: Settings,
        machine: Machine,
        node: Node,
        recoveries: Recoveries,
        tree: Tree,
        freezer: Freezer,
    ) -> None:
        self._settings, self._machine, self._node = settings, machine, node
        self._recoveries, self._tree, self._freezer = recoveries, tree, freezer

    async def restore(self, checkpoint: Checkpoint) -> Relaunch:
        """Precondition: the node has no trainers. Returns once the processes run."""
        builds.check(checkpoint)
        try:
            return await self._restore(checkpoint)
        except (OSError, MulliganError) as error:
            self._node.discard()
            cause = error.strerror if isinstance(error, OSError) else error
            raise MulliganError(f"cannot resume {checkpoint.path}: {cause}") from None

    async def _restore(self, checkpoint: Checkpoint) -> Relaunch:
        owner = checkpoint.path.stat()
        if owner.st_uid != os.geteuid() or owner.st_mode & 0o022:
            raise MulliganError(
                "another user owns it or can write to it, and it holds code that would run as you"
            )
        saved = [codec.decode(SavedTrainer, each) for each in checkpoint.manifest.trainers]
        lineups = self._place(saved, checkpoint.manifest.retired)
        tool, lifelines = await self._freezer.tool(), [Lifeline() for _ in saved]
        outside = {
            **self._tree.streams,
            **{lifeline_name(n): each.theirs for n, each in enumerate(lifelines)},
        }
        aside = JobFolder(self._settings.job_dir).rewound
        restoring = tool.restore(checkpoint.path / PROCESSES, outside, self._tree.group, aside)
        async with self._node.pause():
            async with self._freezer.enter(restoring) as restored:
                for warning in inputs.rewind(self._tree.streams, checkpoint.manifest.inputs):
                    say(warning)
                trainers = [
                    self._admit(*parts, restored) for parts in zip(saved, lineups, lifelines, strict=True)
                ]
                for trainer, each, rank in zip(trainers, saved, checkpoint.manifest.ranks, strict=True):
                    trainer.rank, trainer.protection.checkpoint_step = rank.rank, rank.step
                    holdings = await self._freezer.call(self._load, checkpoint, trainer, each, len(saved))
                    self._node.gates.holdings[trainer.number] = holdings
            self._tree.adopt(restored.child, restored.root)
            for trainer in trainers:
                self._node.watch(trainer)
            for path in restored.rewound:
                say(f"{path} is back as it was at the checkpoint; what came later is in {aside}")
            for path in restored.doubtful:
                say(f"{path} was too large to copy: what was overwritten since the checkpoint stays so")
            return self._recoveries.relaunch(trainers, "the resumption")

    def _place(self, saved: Sequence[SavedTrainer], retired: Sequence[str]) -> list[list[int]]:
        gpus = self._node.gpus
        healthy = gpus.healthy()
        used = {gpu: model for each in saved for gpu, model in each.models.items()}
        suspects = [gpu for gpu in healthy if self._machine.gpus[gpu] in retired]
        assigned = placement.assign(used, {gpu: gpus.model(gpu) for gpu in healthy}, suspects)
        for old, new in assigned.items():
            gpus.note_move(old, new)
        return [placement.line_up(s.gpus, {gpu: assigned[gpu] for gpu in s.models}, healthy) for s in saved]

    def _admit(
        self, saved: SavedTrainer, gpus: list[int], lifeline: Lifeline, restored: criu.Restored
    ) -> Trainer:
        pid = restored.pids[saved.pid]
        files = SharedFiles(*(os.open(f"/proc/{pid}/fd/{number}", os.O_RDWR) for number in saved.descriptors))
        trainer = self._node.admit(
            Attach(pid, saved.arena, saved.device, gpus, saved.environment), files, lifeline
        )
        trainer.is_named, trainer.world_size = saved.is_named, saved.world_size
        trainer.communicators = {slot: messages.Join(*member) for slot, member in saved.communicators.items()}
        protection = trainer.protection
        protection.barred, protection.validated = saved.barred, saved.validated
        protection.next_validation, protection.reason = (
            saved.next_validation,
            "no step has run since it was resumed",
        )
        return trainer

    def _load(self, checkpoint: Checkpoint, trainer: Trainer, saved: SavedTrainer, trainers: int) -> Holdings:
        path, held, memory = (
            checkpoint.path / DEVICE,
            saved.holdings,
            self._settings.snapshot_memory // trainers,
        )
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
