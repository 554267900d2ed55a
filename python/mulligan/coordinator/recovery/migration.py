"""Moves a rank or a node on request: a fresh snapshot, and then a recovery that nothing has caused."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import Any

from mulligan.coordinator.recovery.recoveries import Recoveries
from mulligan.coordinator.referee import Referee
from mulligan.coordinator.status import protection_of
from mulligan.errors import MulliganError
from mulligan.protocol import orders
from mulligan.protocol.trainer import Host, Trainer


async def _target(referee: Referee, trainer: Trainer, gpu: int | None) -> int:
    needed = referee.gates.holdings[trainer.number].device_bytes
    return (await trainer.host.ask(orders.FindGpu(trainer.number, gpu, needed))).gpu


def _check_movable(referee: Referee, trainers: Sequence[Trainer]) -> list[Trainer]:
    if not all(trainer.alive and trainer.number in referee.trainers for trainer in trainers):
        raise MulliganError("it has exited")
    group = referee.group_of(trainers)
    for member in group:
        if member.protection.unreplayable:
            raise MulliganError(f"on rank {member.rank}, {member.protection.unreplayable}")
    return group


def _check_ready(referee: Referee, recoveries: Recoveries, trainers: Sequence[Trainer]) -> None:
    if recoveries.is_active:
        raise MulliganError("the job is recovering from a fault; try again when it has")
    _check_movable(referee, trainers)
    for protection, reason in (protection_of(referee, trainer) for trainer in trainers):
        if protection == "none":
            raise MulliganError(reason)


async def migrate(
    referee: Referee, recoveries: Recoveries, trainer: Trainer, gpu: int | None, no_checkpoint: asyncio.Lock
) -> dict[str, Any]:
    """A move that is refused leaves the job as it was."""
    start = time.monotonic()
    try:
        async with no_checkpoint, contextlib.AsyncExitStack() as halt:
            _check_movable(referee, [trainer])
            await _target(referee, trainer, gpu)
            halt.enter_context(referee.quiesce.demand())
            await referee.quiesce.reach(lambda: _check_movable(referee, [trainer]))
            _check_ready(referee, recoveries, [trainer])
            (old,), new = trainer.gpus_in_use, await _target(referee, trainer, gpu)
            _check_ready(referee, recoveries, [trainer])
            trainer.host.order(orders.TakeGpu(trainer.number, new))
            referee.stragglers.forget(trainer)
            step = trainer.shared.iteration
            relaunch = recoveries.relaunch([trainer], f"the move of rank {trainer.rank} to GPU {new}")
    except MulliganError as error:
        raise MulliganError(f"cannot move rank {trainer.rank}: {error}") from None
    await relaunch
    seconds = round(time.monotonic() - start, 4)
    return {"rank": trainer.rank, "step": step, "old_gpu": old, "gpu": new, "seconds": seconds}


async def migrate_node(
    referee: Referee, recoveries: Recoveries, host: Host, target: Host, no_checkpoint: asyncio.Lock
) -> dict[str, Any]:
    start, trainers = time.monotonic(), [each for each in referee.trainers.values() if each.host is host]
    try:
        if not trainers:
            raise MulliganError("no process of it is using a GPU")
        async with no_checkpoint, contextlib.AsyncExitStack() as halt:
            halt.enter_context(referee.quiesce.demand())
            await referee.quiesce.reach(lambda: _check_movable(referee, trainers))
            _check_ready(referee, recoveries, trainers)
            step, departure = (
                min(each.shared.iteration for each in trainers),
                recoveries.depart(trainers, target),
            )
        await departure
    except MulliganError as error:
        raise MulliganError(f"cannot move {host.name}: {error}") from None
    return {
        "ranks": sorted(trainer.rank for trainer in trainers),
        "step": step,
        "old_node": host.name,
        "node": trainers[0].host.name,
        "seconds": round(time.monotonic() - start, 4),
    }
