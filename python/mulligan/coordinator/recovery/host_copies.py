"""Copies the weights of frozen ranks to host memory: for a job's last checkpoint, or for new proxies."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence

from mulligan.coordinator.checkpointing.contents import Rescued
from mulligan.coordinator.recovery.incident import Incident, Reports
from mulligan.coordinator.recovery.planner import Plan
from mulligan.coordinator.recovery.replies import Replies
from mulligan.coordinator.steps.snapshot_policy import memory_share
from mulligan.protocol import messages, orders
from mulligan.protocol.orders import Preload, Share
from mulligan.protocol.points import Block, Elsewhere, Point
from mulligan.protocol.pool import chunks
from mulligan.protocol.trainer import Node, Trainer


async def for_checkpoint(incident: Incident, plan: Plan, reports: Reports, replies: Replies) -> Rescued:
    """Each block is copied once on each node, by any rank there that still holds it.

    What only another node holds is named. The recovery that resumes the job brings it.
    """
    wanted: dict[Trainer, list[tuple[Block, int]]] = {}
    holders: defaultdict[tuple[int, int], dict[Node, tuple[Trainer, Block]]] = defaultdict(dict)
    to_copy: defaultdict[Trainer, list[Block]] = defaultdict(list)
    for member in incident.group:
        restore = plan.restores[member.number]
        wanted[member] = list(zip(restore.point.replicated, restore.checksums, strict=True))
        for (block, checksum), found in zip(wanted[member], reports[member].checksums, strict=True):
            if found == checksum and member.node not in holders[block.bytes, checksum]:
                holders[block.bytes, checksum][member.node] = member, block
                to_copy[member].append(block)
    copied = {
        (member, chunk): Share(chunk, checksum, member.number, place)
        for member, copy in (await _copy_out(incident, to_copy, replies)).items()
        for chunk, checksum, place in zip(copy.saved, copy.saved_sums, copy.places, strict=True)
    }
    rescued = {}
    for member, blocks in wanted.items():
        weights, elsewhere = [], []
        for block, checksum in blocks:
            by_node = holders[block.bytes, checksum]
            holder, original = by_node.get(member.node) or next(iter(by_node.values()))
            if holder.node is member.node:
                for own, theirs in zip(chunks([block]), chunks([original]), strict=True):
                    weights.append(copied[holder, theirs]._replace(block=own))
            else:
                elsewhere.append(Elsewhere(*block, holder.rank, original.address))
        rescued[member] = orders.Rescued(tuple(weights), tuple(elsewhere))
    return rescued


async def for_new_proxies(incident: Incident, reports: Reports, replies: Replies) -> None:
    """So that the next proxies of these ranks hold what the present ones have reported."""
    points, to_copy = {each: each.points.point or Point() for each in reports}, {}
    for each, point in points.items():
        found = zip(point.replicated, reports[each].checksums, strict=True)
        to_copy[each] = [block for block, checksum in found if checksum is not None]
    copies = await _copy_out(incident, to_copy, replies)
    for each, point in points.items():
        each.node.order(Preload(each.number, dataclasses.replace(copies[each], objects=point.objects)))
    incident.has_kept_weights = True


def beside_snapshot(trainer: Trainer) -> messages.Snapshot:
    """The order for a copy that leaves its snapshot as it is."""
    snapshot = trainer.points.snapshot
    return messages.Snapshot((snapshot,) if snapshot else (), memory_share(trainer))


async def _copy_out(
    incident: Incident, blocks: Mapping[Trainer, Sequence[Block]], replies: Replies
) -> dict[Trainer, Point]:
    for member in incident.present:
        member.send(messages.CopyOut(tuple(blocks.get(member, ())), beside_snapshot(member)))
    return {each: reply.saved for each, reply in (await replies.gather(incident, messages.CopiedOut)).items()}
