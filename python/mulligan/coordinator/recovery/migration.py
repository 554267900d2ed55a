"""Moves a rank or a node on request: a fresh snapshot, and then a recovery that no fault has caused."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from mulligan.coordinator.ranks import Group, check_replayable
from mulligan.coordinator.recovery.placement import MAY_ROUND
from mulligan.coordinator.recovery.recoveries import Recoveries
from mulligan.coordinator.state import JobState
from mulligan.coordinator.status import protection_of
from mulligan.coordinator.steps.stragglers import Stragglers
from mulligan.errors import MulliganError, say
from mulligan.protocol import orders
from mulligan.protocol.trainer import Node, Trainer, rank_numbers


class Migrations:
    """A move that is refused leaves the job as it was."""

    def __init__(
        self, job: JobState, stragglers: Stragglers, recoveries: Recoveries, no_checkpoint: asyncio.Lock
    ) -> None:
        self._ranks, self._journal, self._quiesce = job.ranks, job.journal, job.quiesce
        self._stragglers, self._recoveries, self._no_checkpoint = stragglers, recoveries, no_checkpoint

    async def move_rank(self, trainer: Trainer, gpu: int | None) -> dict[str, Any]:
        start = time.monotonic()
        try:
            async with self._no_checkpoint:
                self._check_movable([trainer])
                await self._find_gpu(trainer, gpu)
                async with self._at_rest([trainer]):
                    (old,), new = trainer.gpus_in_use, await self._find_gpu(trainer, gpu)
                    self._check_ready([trainer])
                    trainer.node.order(orders.TakeGpu(trainer.number, new))
                    self._stragglers.forget(trainer)
                    step, purpose = trainer.shared.iteration, f"the move of rank {trainer.rank} to GPU {new}"
                    self._recoveries.restart([trainer], purpose)
        except MulliganError as error:
            raise MulliganError(f"cannot move rank {trainer.rank}: {error}") from None
        await self._recoveries.wait()
        move = {"step": step, "old_gpu": old, "gpu": new, "seconds": round(time.monotonic() - start, 4)}
        self._journal.write("migrated", ranks=[trainer.rank], **move)
        say(f"rank {trainer.rank} has moved to GPU {new}, {MAY_ROUND}")
        return {"rank": trainer.rank, **move}

    async def move_if_possible(self, rank: int, old_gpu_problem: str = "") -> None:
        """To any free GPU. With a problem, its old GPU is retired."""
        try:
            await self._recoveries.wait()
            trainer = self._ranks.with_rank(rank)
            move = await self.move_rank(trainer, None)
        except MulliganError as error:
            say(f"{error}; the job goes on")
        else:
            if old_gpu_problem:
                trainer.node.order(orders.RetireGpu(move["old_gpu"], old_gpu_problem))

    async def move_node(self, node: Node, target: Node) -> dict[str, Any]:
        start, trainers = time.monotonic(), [each for each in self._ranks if each.node is node]
        try:
            if not trainers:
                raise MulliganError("no process of it is using a GPU")
            async with self._no_checkpoint, self._at_rest(trainers):
                step = min((each.shared.iteration for each in trainers if not each.is_helper), default=0)
                incident = self._recoveries.restart(trainers, f"the move of {node.name}", needs_proxy=False)
                incident.leaving, incident.destination = list(trainers), target
            await self._recoveries.wait()
            if incident.refusal or incident.leaving:
                raise MulliganError(incident.refusal or "the job has ended, or has gone back to a checkpoint")
        except MulliganError as error:
            raise MulliganError(f"cannot move {node.name}: {error}") from None
        move = {
            "ranks": rank_numbers(trainers),
            "step": step,
            "old_node": node.name,
            "node": trainers[0].node.name,
            "seconds": round(time.monotonic() - start, 4),
        }
        self._journal.write("migrated", **move)
        return move

    @contextlib.asynccontextmanager
    async def _at_rest(self, trainers: Sequence[Trainer]) -> AsyncIterator[None]:
        with self._quiesce.demand():
            await self._quiesce.reach(lambda: self._check_movable(trainers))
            self._check_ready(trainers)
            yield

    async def _find_gpu(self, trainer: Trainer, gpu: int | None) -> int:
        needed = trainer.points.device_bytes
        return (await trainer.node.ask(orders.FindGpu(trainer.number, gpu, needed))).gpu

    def _check_movable(self, trainers: Sequence[Trainer]) -> Group:
        if not all(trainer.alive and self._ranks.get(trainer.number) for trainer in trainers):
            raise MulliganError("it has exited")
        check_replayable(group := self._ranks.joint_group_of(trainers))
        return group

    def _check_ready(self, trainers: Sequence[Trainer]) -> None:
        if self._recoveries.is_active:
            raise MulliganError("the job is recovering from a fault; try again when it has")
        self._check_movable(trainers)
        for protection, reason in (protection_of(each, self._ranks.group_of(each)) for each in trainers):
            if protection is None:
                raise MulliganError(reason)
