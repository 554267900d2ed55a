"""Has every node write its part of a checkpoint. See checkpoints/replicas.py for leaders and followers."""

import asyncio
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from mulligan.coordinator.nodes import ask_each
from mulligan.protocol import orders
from mulligan.protocol.trainer import Node

_WORTH_FOLLOWING = 1 / 8  # of a sketch


def choose_leaders(sketches: Sequence[Collection[int]]) -> dict[int, int]:
    """By each follower's index, its leader's: the earlier node with which it has the most in common."""
    holders: dict[int, int] = {}
    leaders: dict[int, int] = {}
    for index, sketch in enumerate(sketches):
        best = Counter(holders[each] for each in sketch if each in holders).most_common(1)
        if best and best[0][1] >= _WORTH_FOLLOWING * len(sketch):
            leaders[index] = best[0][0]
        else:
            holders.update((each, index) for each in sketch if each not in holders)
    return leaders


async def write_parts(nodes: Sequence[Node], writes: Sequence[orders.Write]) -> list[orders.Written]:
    parts = [write.part for write in writes if write.part]
    if len(parts) < 2:
        return await ask_each(zip(nodes, writes, strict=True))
    listed = await ask_each((node, orders.ListChunks(parts[0].token)) for node in nodes)
    leaders, writes = choose_leaders([each.checksums for each in listed]), list(writes)
    for follower, leader in leaders.items():
        writes[follower] = replace(writes[follower], partner=parts[leader].seat, follows=True)
        writes[leader] = replace(writes[leader], partner=parts[follower].seat)

    async def write(index: int) -> orders.Written:
        try:
            return (await ask_each([(nodes[index], writes[index])]))[0]
        finally:
            for follower in (each for each in leaders if leaders[each] == index):
                nodes[follower].order(orders.LeaderDone())

    results = await asyncio.gather(*map(write, range(len(nodes))), return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return [result for result in results if not isinstance(result, BaseException)]
