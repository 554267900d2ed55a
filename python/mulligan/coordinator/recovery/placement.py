"""Where the ranks of a recovery go on: on their GPU, a spare one, a spare node, or a neighbour's GPU."""

from collections.abc import Awaitable, Callable, Mapping

from mulligan.coordinator.nodes import ask_each
from mulligan.coordinator.ranks import Group
from mulligan.coordinator.recovery.incident import Incident
from mulligan.coordinator.state import JobState
from mulligan.errors import MulliganError, say
from mulligan.job.history import name_ranks
from mulligan.protocol import orders
from mulligan.protocol.trainer import Node, Trainer, rank_numbers, who

MAY_ROUND = "where sums may round differently"
MoveNode = Callable[[Node, Node | None, Group], Awaitable[list[Trainer]]]


class Placement:
    def __init__(self, job: JobState, move_node: MoveNode) -> None:
        self._job, self._move_node = job, move_node
        self._corrupters: set[str] = set()

    def count_corruption(self, trainer: Trainer) -> bool:
        """Returns whether its GPU is retired for it."""
        if len(trainer.gpus_in_use) > 1:
            return False
        (gpu,) = trainer.gpus_in_use
        if is_second := (uuid := trainer.node.uuids[gpu]) in self._corrupters:
            trainer.node.order(orders.RetireGpu(gpu, "has corrupted data twice"))
        self._corrupters.add(uuid)
        return is_second

    async def replace(self, incident: Incident, lost: Mapping[Trainer, bool]) -> None:
        """Their proxies have been killed. Each comes with whether that counts against its GPU."""
        may_share = self._job.settings.share_gpus and not self._job.nodes.has_spare
        questions = []
        for trainer, is_strike in lost.items():
            sharing = trainer.points.device_bytes if may_share else None
            elsewhere = trainer.points.device_bytes if trainer in incident.moving else None
            questions.append((trainer.node, orders.Replace(trainer.number, is_strike, sharing, elsewhere)))
        incident.moving -= lost.keys()
        for trainer, replaced in zip(lost, await ask_each(questions), strict=True):
            for change in replaced.changes:
                self._announce(trainer, change)
            if replaced.why_no_gpu:
                incident.without_gpu[trainer] = replaced.why_no_gpu
            else:
                incident.restarted.add(trainer)

    async def borrow_gpus(self, incident: Incident) -> bool:
        """For a last replay, each rank that has no GPU gets a proxy on another's. False if one does not."""
        lacking = [member for member in incident.group if member in incident.without_gpu]
        questions = [
            (m.node, orders.Replace(m.number, False, m.points.device_bytes, is_loan=True)) for m in lacking
        ]
        for trainer, replaced in zip(lacking, await ask_each(questions), strict=True):
            if replaced.why_no_gpu:
                say(f"{trainer.name}'s steps since its last snapshot are not saved: {replaced.why_no_gpu}")
                return False
        for trainer in lacking:
            del incident.without_gpu[trainer]
            incident.restarted.add(trainer)
        return True

    async def move_node(self, incident: Incident) -> list[Trainer]:
        """Moves a node that is asked to, or has a rank with no GPU. Returns the trainers that moved."""
        first = next(iter([*incident.without_gpu, *incident.leaving]), None)
        if (
            first is None
            or incident.why_no_more_tries
            or (incident.without_gpu and not self._job.nodes.has_spare)
        ):
            return []
        old, why = first.node, incident.without_gpu.get(first, "")
        try:
            moved = await self._move_node(old, None if why else incident.destination, incident.group)
        except MulliganError as error:
            incident.leaving, incident.refusal = [], str(error)
            if why:
                incident.without_gpu[first] = f"{why}, nor could {old.name} move to a spare node ({error})"
            return []
        incident.leaving = [each for each in incident.leaving if each not in moved]
        for trainer in moved:
            incident.without_gpu.pop(trainer, None)
        ranks, new = rank_numbers(moved), first.node.name
        why = why or incident.why_leaving
        reason = why or "on request"
        self._job.journal.write("node_moved", ranks=ranks, old_node=old.name, node=new, reason=reason)
        say(f"{why}{': ' * bool(why)}{name_ranks(ranks)} moved from {old.name} to {new}, {MAY_ROUND}")
        return moved

    def _announce(self, trainer: Trainer, change: orders.GpuChange) -> None:
        old, new, reason, is_shared = change
        if trainer.helped and {old, new} & set(trainer.helped.gpus_in_use):  # it goes with its rank
            return
        self._job.journal.write(
            "moved", **who(trainer), gpu=new, retired=old, reason=reason, shared=is_shared
        )
        how = "shares" if is_shared else "moves to"
        say(f"{trainer.name_gpu(old)} {reason}: {trainer.name} {how} GPU {new}, {MAY_ROUND}")
