"""Which node keeps a copy of whose checkpoints in its memory, and has those copies made."""

import asyncio
from collections.abc import Callable, Hashable, Sequence

from mulligan.coordinator.cluster.remote import RemoteNode
from mulligan.errors import MulliganError, say
from mulligan.protocol.cluster_messages import Ship


def place(count: int) -> list[int]:
    """The buddy of each of so many machines: pairs, and a ring of the last three if one is left over.

    This is the placement of Gemini (Wang et al., SOSP 2023) for two replicas. Of all placements, groups lose
    a checkpoint in the fewest cases of several failures at once.
    """
    buddies = [machine ^ 1 for machine in range(count)]
    if count % 2:
        ring = range(max(count - 3, 0), count)
        buddies[ring.start :] = [*ring[1:], ring.start]
    return buddies


def choose(machines: Sequence[Hashable]) -> list[int]:
    """The buddy of each node, given what it runs on. Nodes that share a machine are lost together."""
    sharing: dict[Hashable, list[int]] = {}
    for node_rank, machine in enumerate(machines):
        sharing.setdefault(machine, []).append(node_rank)
    groups = list(sharing.values()) if len(sharing) > 1 else [[each] for each in range(len(machines))]
    buddies: dict[int, int] = {}
    for nodes, buddy in zip(groups, place(len(groups)), strict=True):
        buddies |= {node_rank: groups[buddy][at % len(groups[buddy])] for at, node_rank in enumerate(nodes)}
    return [buddies[node_rank] for node_rank in range(len(machines))]


class Buddies:
    def __init__(self, note: Callable[..., None], steps: dict[int, int]) -> None:
        self._note = note
        self.steps = steps
        """Of each checkpoint, by its number."""
        self._task: asyncio.Task[None] | None = None
        self._next: tuple[Sequence[RemoteNode], int] | None = None
        self._has_warned = False

    def copy(self, nodes: Sequence[RemoteNode], number: int, step: int) -> None:
        """One that is overtaken before it has begun is left out."""
        self.steps[number] = step
        if len(nodes) > 1 and all(node.hello.cluster.buddy_memory for node in nodes):
            self._next = list(nodes), number
            if self._task is None or self._task.done():
                self._task = asyncio.create_task(self._work())

    async def _work(self) -> None:
        while self._next:
            (nodes, number), self._next = self._next, None
            buddies = [nodes[buddy] for buddy in choose([node.hello.addresses for node in nodes])]
            copies = (self._copy(at, node, buddies[at], number) for at, node in enumerate(nodes))
            if all(await asyncio.gather(*copies)):
                self._note("buddy_copies", step=self.steps[number])

    async def _copy(self, node_rank: int, node: RemoteNode, buddy: RemoteNode, number: int) -> bool:
        try:
            await node.ask(Ship(node_rank, number, buddy.address, is_urgent=False))
        except MulliganError as error:
            self._note("buddy_failed", node=node.name, buddy=buddy.name, reason=str(error))
            if not self._has_warned and node.link.is_connected and buddy.link.is_connected:
                self._has_warned = True
                say(f"{buddy.name} keeps no copy of {node.name}'s checkpoint: {error}; it is on the disk")
            return False
        buddy.copies[node_rank] = number
        return True
