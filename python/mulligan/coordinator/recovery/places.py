"""The job's GPUs on all of its nodes, who is on each, and how a trainer's next proxy is put on one."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from mulligan.coordinator.nodes import Nodes
from mulligan.coordinator.state import JobState
from mulligan.protocol import hosting, orders
from mulligan.protocol.trainer import Place, Trainer

_START_SECONDS, _POLL_SECONDS = 30.0, 0.1


@dataclass
class Gpu:
    model: str
    """Empty if NVML cannot tell."""
    memory: int
    is_claimed: bool = False
    """It is no spare, and its node's command is still starting, so a rank may yet come to it."""
    users: list[Trainer] = field(default_factory=list)

    @property
    def is_free(self) -> bool:
        return not (self.users or self.is_claimed)


Gpus = Mapping[Place, Gpu]


def gpus_of(job: JobState) -> dict[Place, Gpu]:
    """The healthy ones of the nodes that answer, less other programs'. A node's spares come first."""
    gpus, occupied, active = dict[Place, Gpu](), set[Place](), set(job.nodes.active)
    ranks = [each for each in job.ranks.without_helpers if each.alive]
    expected = max((each.world_size or 1 for each in ranks), default=1)
    have_come = sum(bool(each.shared.devices_used) or len(each.gpus) == 1 for each in ranks) >= expected
    for node in job.nodes.with_gpus():
        has_begun = have_come or any(each.shared.steps_logged for each in node.members)
        is_starting = node in active and not has_begun
        for gpu in sorted(node.healthy_gpus, key=lambda each: not each.is_spare):
            place = Place(node.name, gpu.number)
            gpus[place] = Gpu(gpu.model, gpu.memory, is_starting and not gpu.is_spare)
            if gpu.is_occupied:
                occupied.add(place)
    for trainer in job.ranks:
        for place in trainer.places:
            if place in gpus:
                gpus[place].users.append(trainer)
    return {place: gpu for place, gpu in gpus.items() if gpu.users or place not in occupied}


async def await_free_gpu(job: JobState) -> None:
    """While the job starts, a spare node may yet join, and a GPU may turn out to be no rank's."""
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        unused = [gpu for gpu in gpus_of(job).values() if not gpu.users]
        if any(gpu.is_free for gpu in unused) or not (unused or job.nodes.expects_spares):
            return
        await asyncio.sleep(_POLL_SECONDS)


def free_for(trainer: Trainer, gpus: Gpus) -> list[Place]:
    """The best first: at home, on the host that it prefers, and then beside others of its node.

    So a node's ranks keep their fast links to each other, and few spare nodes are taken.
    """
    hosts = {each.hosted.node for each in trainer.node.members if each.hosted}

    def distance(place: Place) -> tuple[bool, ...]:
        return place.node != trainer.node.name, place.node != trainer.preferred_host, place.node not in hosts

    return sorted((place for place, gpu in gpus.items() if gpu.is_free), key=distance)


async def reserve(
    nodes: Nodes, trainer: Trainer, node: str, gpu: int | None, needed_bytes: int, may_share: bool = False
) -> Place:
    """Raises if that GPU will not do, or with none named, no free one there. Its proxy goes on meanwhile."""
    question: orders.Order[orders.Target]
    if node == trainer.node.name:
        question = orders.FindGpu(trainer.number, gpu, needed_bytes, may_share)
    else:
        question = hosting.ReserveGpu(trainer.number, nodes.host(node), gpu, needed_bytes, may_share)
    return Place(node, (await trainer.node.ask(question)).gpu)


def taking(trainer: Trainer, place: Place, is_shared: bool) -> list[orders.Order[None]]:
    """The orders for its node, after which its next proxy starts on the GPU that is reserved for it."""
    if place.node != trainer.node.name:
        return [hosting.TakeHost(trainer.number, place.node, is_shared)]
    home = [hosting.TakeHost(trainer.number, "")] if trainer.hosted else []
    return [*home, orders.TakeGpu(trainer.number, place.gpu, is_shared)]


def is_shared_by(trainer: Trainer, others: list[Trainer], gpu: Gpu | None = None) -> bool:
    """Whether it would be one of several ranks on a GPU that has these users, or to which one may come."""
    has_rank = any(each is not trainer and not each.is_helper for each in others)
    return not trainer.is_helper and (has_rank or bool(gpu and gpu.is_claimed))


def node_fields(old: Place, new: Place) -> dict[str, str]:
    """For the journal."""
    return {"old_node": old.node, "node": new.node} if new.node else {}
