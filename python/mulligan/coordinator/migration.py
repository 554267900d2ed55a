"""Moves a rank to another GPU on request: a fresh snapshot, and then a recovery that nothing has caused."""

import asyncio
import contextlib
import time
from typing import Any

from mulligan.agent.node import Node
from mulligan.agent.trainer import Trainer
from mulligan.coordinator.recovery import Recoveries
from mulligan.coordinator.views import protection_of
from mulligan.errors import MulliganError
from mulligan.memory import format_size


def _target(node: Node, trainer: Trainer, gpu: int | None) -> int:
    if len(trainer.gpus_in_use) > 1:
        raise MulliganError("it uses several GPUs")
    (old,), gpus = trainer.gpus_in_use, node.gpus
    users = {each: other.rank for other in node.trainers.values() for each in other.gpus_in_use}
    free = [each for each in gpus.healthy() if each not in users]
    offer = f"free GPUs: {', '.join(map(str, sorted(free)))}" if free else "no GPU is free (see --spare-gpus)"
    if gpu is None and not free:
        raise MulliganError(offer)
    new = free[-1] if gpu is None else gpu
    if new not in free:
        problem = (
            f"is in use by rank {users[new]}" if new in users else gpus.retired.get(new, "is not the job's")
        )
        raise MulliganError(f"GPU {new} {problem}; {offer}")
    if gpus.model(new) != gpus.model(old):
        raise MulliganError(
            f"it chose its kernels for a {gpus.model(old)}, and GPU {new} is a {gpus.model(new)}"
        )
    snapshot, room = node.gates.holdings[trainer.number].snapshot, gpus.free_bytes(new)
    needed = sum(segment.bytes for segment in snapshot.objects.segments) if snapshot else 0
    if room is not None and room < needed:
        raise MulliganError(f"it needs {format_size(needed)}, and GPU {new} has {format_size(room)} free")
    return new


def _check_movable(node: Node, trainer: Trainer) -> list[Trainer]:
    if not trainer.alive or trainer.number not in node.trainers:
        raise MulliganError("it has exited")
    group = node.group_of([trainer])
    for member in group:
        if member.protection.unreplayable:
            raise MulliganError(f"on rank {member.rank}, {member.protection.unreplayable}")
    return group


async def migrate(
    node: Node, recoveries: Recoveries, trainer: Trainer, gpu: int | None, no_checkpoint: asyncio.Lock
) -> dict[str, Any]:
    """A move that is refused leaves the job as it was."""
    start = time.monotonic()
    try:
        async with no_checkpoint, contextlib.AsyncExitStack() as halt:
            _check_movable(node, trainer)
            _target(node, trainer, gpu)
            halt.enter_context(node.halts.demand())
            await node.halts.reach(lambda: _check_movable(node, trainer))
            if recoveries.is_active:
                raise MulliganError("the job is recovering from a fault; try again when it has")
            _check_movable(node, trainer)
            if protection_of(node, trainer)[0] == "none":
                raise MulliganError(protection_of(node, trainer)[1])
            (old,), new = trainer.gpus_in_use, _target(node, trainer, gpu)
            trainer.move(old, new)
            node.gpus.note_move(old, new)
            node.stragglers.forget(trainer)
            step = trainer.shared.step
            relaunch = recoveries.relaunch([trainer], f"the move of rank {trainer.rank} to GPU {new}")
    except MulliganError as error:
        raise MulliganError(f"cannot move rank {trainer.rank}: {error}") from None
    await relaunch
    seconds = round(time.monotonic() - start, 4)
    return {"rank": trainer.rank, "step": step, "old_gpu": old, "gpu": new, "seconds": seconds}
