"""Copies the weights of frozen ranks to host memory: for an emergency checkpoint, or for new proxies."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping

from mulligan.coordinator.checkpointing.contents import Weights
from mulligan.coordinator.ranks import Ranks
from mulligan.coordinator.recovery.incident import Incident
from mulligan.coordinator.recovery.planner import Plan
from mulligan.coordinator.recovery.replies import Replies
from mulligan.coordinator.steps.snapshot_policy import SnapshotPolicy
from mulligan.protocol import messages
from mulligan.protocol.orders import Preload, Share
from mulligan.protocol.points import Block, Point
from mulligan.protocol.pool import chunks
from mulligan.protocol.trainer import Node, Trainer

Content = tuple[int, int]
"""A block's size and checksum."""
Holders = Mapping[Content, tuple[int, Block]]


class Deposits:
    def __init__(self, ranks: Ranks, snapshot_policy: SnapshotPolicy, replies: Replies) -> None:
        self._ranks, self._snapshot_policy, self._replies = ranks, snapshot_policy, replies

    async def for_checkpoint(
        self, incident: Incident, plan: Plan, reports: Mapping[Trainer, messages.Report]
    ) -> Weights:
        """Each block is copied once on each node, by any rank that still holds it."""
        sums: defaultdict[Node, dict[int, tuple[int | None, ...]]] = defaultdict(dict)
        for member in incident.group:
            sums[member.node][member.number] = reports[member].checksums
        held_by = {node: _holders(plan, each) for node, each in sums.items()}
        blocks = {
            member: tuple(block for number, block in held_by[member.node].values() if number == member.number)
            for member in incident.present
        }
        deposited = await self._copy_out(incident, blocks)
        deposits = {m.number: _shares_of(m.number, each.saved) for m, each in deposited.items()}
        return {m: _weights(plan, m.number, held_by[m.node], deposits) for m in incident.group}

    async def for_new_proxies(self, incident: Incident, reports: Mapping[Trainer, messages.Report]) -> None:
        """So that the next proxies of these ranks hold what the present ones have reported."""
        points = {each: self._ranks.points_of(each).point or Point() for each in reports}
        blocks = {
            each: tuple(
                b for b, got in zip(points[each].replicated, report.checksums, strict=True) if got is not None
            )
            for each, report in reports.items()
        }
        deposits = await self._copy_out(incident, blocks)
        for each, point in points.items():
            deposit = dataclasses.replace(deposits[each].saved, objects=point.objects)
            each.node.order(Preload(each.number, deposit))
        incident.has_kept_weights = True

    async def _copy_out(
        self, incident: Incident, blocks: Mapping[Trainer, tuple[Block, ...]]
    ) -> dict[Trainer, messages.CopiedOut]:
        for member in incident.present:
            snapshot = self._ranks.points_of(member).snapshot
            order = self._snapshot_policy.complete(member, messages.Snapshot((snapshot,) if snapshot else ()))
            member.send(messages.CopyOut(blocks.get(member, ()), order))
        return await self._replies.gather(incident, messages.CopiedOut)


def _contents(plan: Plan, number: int) -> list[tuple[Block, Content]]:
    restore = plan.restores[number]
    pairs = zip(restore.point.replicated, restore.checksums, strict=True)
    return [(block, (block.bytes, checksum)) for block, checksum in pairs]


def _holders(plan: Plan, sums: Mapping[int, tuple[int | None, ...]]) -> Holders:
    """`sums` are the reports of one node's ranks."""
    found: dict[Content, tuple[int, Block]] = {}
    for number, report in sums.items():
        for (block, content), reported in zip(_contents(plan, number), report, strict=True):
            if reported == content[1]:
                found.setdefault(content, (number, block))
    return found


def _shares_of(number: int, deposit: Point) -> dict[Block, Share]:
    parts = zip(deposit.saved, deposit.saved_sums, deposit.places, strict=True)
    return {chunk: Share(chunk, checksum, number, place) for chunk, checksum, place in parts}


def _weights(
    plan: Plan, number: int, held_by: Holders, deposits: Mapping[int, Mapping[Block, Share]]
) -> list[Share]:
    """One rank's replicated blocks, at its own addresses, out of the chunks that its node has deposited.

    What only another node holds is left out. The recovery that resumes the job brings it.
    """
    shares = []
    for block, content in _contents(plan, number):
        if content in held_by:
            holder, theirs = held_by[content]
            for chunk, their_chunk in zip(chunks([block]), chunks([theirs]), strict=True):
                shares.append(deposits[holder][their_chunk]._replace(block=chunk))
    return shares
