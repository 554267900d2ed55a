"""After a lost GPU with no spare: which survivors copy out which weights, each of them once. No I/O."""

from collections.abc import Mapping

from mulligan.checkpoints.device_state import Piece
from mulligan.coordinator.planner import Plan
from mulligan.points import Block
from mulligan.pool import chunks

Content = tuple[int, int]
"""A block's size and checksum."""


def _contents(plan: Plan, number: int) -> list[tuple[Block, Content]]:
    restore = plan.restores[number]
    pairs = zip(restore.point.replicated, restore.sums, strict=True)
    return [(block, (block.bytes, checksum)) for block, checksum in pairs]


def holders(plan: Plan, sums: Mapping[int, tuple[int | None, ...]]) -> dict[Content, tuple[int, Block]]:
    """`sums` are the ranks' reports. The plan has made sure that somebody holds each content."""
    found: dict[Content, tuple[int, Block]] = {}
    for number in plan.restores:
        for (block, content), reported in zip(_contents(plan, number), sums[number], strict=True):
            if reported == content[1]:
                found.setdefault(content, (number, block))
    return found


def weights(
    plan: Plan,
    number: int,
    held_by: Mapping[Content, tuple[int, Block]],
    deposits: Mapping[int, Mapping[Block, Piece]],
) -> list[Piece]:
    """One rank's replicated blocks, at its own addresses, out of the chunks that the holders deposited."""
    pieces = []
    for block, content in _contents(plan, number):
        holder, theirs = held_by[content]
        for chunk, their_chunk in zip(chunks([block]), chunks([theirs]), strict=True):
            pieces.append(deposits[holder][their_chunk]._replace(block=chunk))
    return pieces
