"""Where the ranks of a recovery go on: on their GPU, a spare one, a spare node, or a neighbour's GPU."""

from collections.abc import Awaitable, Callable, Mapping

from mulligan.coordinator.checkpointing import contents
from mulligan.coordinator.nodes import Nodes, ask_each
from mulligan.coordinator.ranks import Ranks
from mulligan.coordinator.recovery.incident import Incident
from mulligan.errors import MulliganError, say
from mulligan.job.history import name_ranks
from mulligan.job.journal import Journal
from mulligan.job.settings import Settings
from mulligan.protocol import orders
from mulligan.protocol.trainer import Node, Trainer

MoveNode = Callable[[Node, Node | None, Callable[[], orders.Capture]], Awaitable[list[Trainer]]]


class Placement:
    def __init__(
        self, settings: Settings, ranks: Ranks, nodes: Nodes, journal: Journal, move_node: MoveNode
    ) -> None:
        self._settings, self._ranks, self._nodes, self._journal = settings, ranks, nodes, journal
        self._move_node = move_node
        self._corrupters: set[str] = set()

    def convict(self, trainer: Trainer) -> bool:
        """Counts a silent corruption. Returns whether its GPU is retired for it."""
        if len(trainer.gpus_in_use) > 1:
            return False
        (gpu,) = trainer.gpus_in_use
        if is_second := (uuid := trainer.node.uuids[gpu]) in self._corrupters:
            trainer.node.order(orders.RetireGpu(gpu, "has corrupted data twice"))
        self._corrupters.add(uuid)
        return is_second

    async def replace(self, incident: Incident, lost: Mapping[Trainer, bool]) -> None:
        """Their proxies have been killed. Each comes with whether that counts against its GPU."""
        questions = [
            (trainer.node, self._order(trainer, is_strike, trainer in incident.moving))
            for trainer, is_strike in lost.items()
        ]
        incident.moving -= lost.keys()
        for trainer, replaced in zip(lost, await ask_each(questions), strict=True):
            for change in replaced.changes:
                self._announce(trainer, change)
            if replaced.why_no_gpu:
                incident.without_gpu[trainer] = replaced.why_no_gpu
            else:
                incident.restarted.add(trainer)

    async def move_node(self, incident: Incident) -> list[Trainer]:
        """Moves a node that is asked to, or has a rank with no GPU. Returns the trainers that moved."""
        first = next(iter([*incident.without_gpu, *incident.leaving]), None)
        if first is None or incident.hopeless or (incident.without_gpu and not self._nodes.has_spare):
            return []
        old, why = first.node, incident.without_gpu.get(first, "")
        # Replicas on the other nodes have the weights. If not, there is the snapshot.
        weights: contents.Weights = {member: () for member in incident.group if member.node is old}

        def capture() -> orders.Capture:
            return contents.orders_for(self._ranks, [old], weights)[old]

        try:
            moved = await self._move_node(old, None if why else incident.destination, capture)
        except MulliganError as error:
            incident.leaving, incident.refusal = [], str(error)
            if why:
                incident.without_gpu[first] = f"{why}, nor could {old.name} move to a spare node ({error})"
            return []
        incident.leaving = [each for each in incident.leaving if each not in moved]
        for trainer in moved:
            incident.without_gpu.pop(trainer, None)
        ranks, new = sorted(trainer.rank for trainer in moved), first.node.name
        why = why or incident.why_leaving
        self._journal.write(
            "node_moved", ranks=ranks, old_node=old.name, node=new, reason=why or "on request"
        )
        say(
            f"{why}{': ' * bool(why)}{name_ranks(ranks)} moved from {old.name} to {new},"
            " where sums may round differently"
        )
        return moved

    def _order(self, trainer: Trainer, is_strike: bool, is_moving: bool) -> orders.Replace:
        may_share = self._settings.share_gpus and not self._nodes.has_spare
        held = self._ranks.points_of(trainer)
        sharing, elsewhere = (held.device_bytes if wanted else None for wanted in (may_share, is_moving))
        return orders.Replace(trainer.number, is_strike, sharing, elsewhere)

    def _announce(self, trainer: Trainer, change: orders.GpuChange) -> None:
        old, new, reason, is_shared = change
        self._journal.write(
            "moved", ranks=[trainer.rank], gpu=new, retired=old, reason=reason, shared=is_shared
        )
        how = "shares" if is_shared else "moves to"
        say(
            f"{trainer.name_gpu(old)} {reason}: rank {trainer.rank} {how} GPU {new},"
            " where sums may round differently"
        )
