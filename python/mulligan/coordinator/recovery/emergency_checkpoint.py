"""After a lost GPU with no spare: which survivors copy out which weights, once on each node. No I/O."""

from collections.abc import Mapping

from mulligan.coordinator.recovery.planner import Plan
from mulligan.protocol.orders import Share
from mulligan.protocol.points import Block, Point
from mulligan.protocol.pool import chunks

Content = tuple[int, int]
"""A block's size and checksum."""
Holders = Mapping[Content, tuple[int, Block]]


def _contents(plan: Plan, number: int) -> list[tuple[Block, Content]]:
    restore = plan.restores[number]
    pairs = zip(restore.point.replicated, restore.sums, strict=True)
    return [(block, (block.bytes, checksum)) for block, checksum in pairs]


def holders(plan: Plan, sums: Mapping[int, tuple[int | None, ...]]) -> Holders:
    """`sums` are the reports of one node's ranks."""
    found: dict[Content, tuple[int, Block]] = {}
    for number, report in sums.items():
        for (block, content), reported in zip(_contents(plan, number), report, strict=True):
            if reported == content[1]:
                found.setdefault(content, (number, block))
    return found


def shares_of(number: int, deposit: Point) -> dict[Block, Share]:
    parts = zip(deposit.saved, deposit.saved_sums, deposit.places, strict=True)
    return {chunk: Share(chunk, checksum, number, place) for chunk, checksum, place in parts}


def weights(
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
