"""In a job of several nodes, leases the gate to the agents while steps are routine."""

import asyncio
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import cast

from mulligan.coordinator.checkpointing.checkpointer import Checkpointer
from mulligan.coordinator.cluster.recall import Recalls
from mulligan.coordinator.cluster.remote import RemoteNode
from mulligan.coordinator.ranks import Group
from mulligan.coordinator.state import JobState
from mulligan.coordinator.steps.gate_driver import GateDriver, Hear
from mulligan.protocol import wire
from mulligan.protocol.cluster_messages import Lease, LeaseReport
from mulligan.protocol.gate import Arrivals, GateReplies
from mulligan.protocol.trainer import Trainer

FAN_OUT = 16
_RETRY_SECONDS = 10.0  # after which a snapshot for which there was no room is considered again


@dataclass(frozen=True)
class _Lease:
    number: int
    group: Group
    granted: float


def _by_node(trainers: Iterable[Trainer]) -> dict[RemoteNode, list[Trainer]]:
    nodes: dict[RemoteNode, list[Trainer]] = {}
    for trainer in trainers:
        nodes.setdefault(cast(RemoteNode, trainer.node), []).append(trainer)
    return nodes


class Leases:
    def __init__(self, job: JobState, driver: GateDriver, checkpointer: Checkpointer, hear: Hear) -> None:
        self._ranks, self._gate, self._quiesce = job.ranks, job.gate, job.quiesce
        self._driver, self._checkpointer, self._hear = driver, checkpointer, hear
        self._lease: _Lease | None = None
        self._last_lease = 0
        self.recalls = Recalls[RemoteNode]()
        self._is_catching_up = False
        self._settled = asyncio.Event()

    def discard(self) -> None:
        self._lease = None
        self.recalls.discard()
        self._settled.set()

    def on_freeze(self, group: Group) -> None:
        self._recall(_by_node(group))

    async def settle(self) -> None:
        if self._lease:
            self._recall(())
        while not self.recalls.is_settled:
            await self._settled.wait()

    def take_over(self, leased: Sequence[Trainer]) -> None:
        """From a coordinator that has died. Every node is recalled, whatever it holds."""
        self.recalls.start_holding()
        for trainer in leased:
            trainer.is_leased = True
        self._recall(_by_node(self._ranks))

    def on_want_recall(self, lease: int) -> None:
        if self._lease and self._lease.number == lease:
            self._recall(())

    def on_lease_report(self, node: RemoteNode, report: LeaseReport) -> None:
        if self.recalls.on_report(node, report):
            self._catch_up()

    def _recall(self, nodes: Collection[RemoteNode]) -> None:
        lease, self._lease = self._lease, None
        if lease:
            nodes = {*nodes, *_by_node(lease.group)}
            self.recalls.start_holding()
        recall = wire.pack(self.recalls.begin(nodes))
        for node in nodes:
            node.link.send(recall)
        self._settled.clear()
        if self.recalls.is_settled:
            self._catch_up()

    def _catch_up(self) -> None:
        recalled = self.recalls.finish(self._gate)
        self._settled.set()
        for number, reply in recalled.replies.items():
            self._ranks[number].send(reply)
        for number, (buffer, age) in recalled.buffers.items():
            self._ranks[number].is_leased = False
            self._driver.note_leased_gates(self._ranks[number], buffer, age)
        if buffers := {number: buffer for number, (buffer, _) in recalled.buffers.items() if buffer.order}:
            self._driver.take_over_saving(self._ranks.group_of(self._ranks[min(buffers)]), buffers)
        self._is_catching_up = True  # a gate that opens meanwhile must not begin the next lease
        for number, epoch, message in recalled.unheard:
            if trainer := self._ranks.get(number):
                self._hear(trainer, epoch, message)
        self._is_catching_up = False

    def consider(self, group: Group, arrivals: Arrivals, replies: GateReplies) -> None:
        kinds = {(each.at_update, each.step, bool(each.point)) for each in arrivals.values()}
        (at_update, step, _), *others = kinds
        is_routine = at_update and not others and self._gate.saving.keys() <= self._gate.extras
        is_busy = self._lease or not self.recalls.is_settled or self._is_catching_up
        if not is_routine or is_busy or len(group) < 2 or self._driver.triage.suspicion_of(group):
            return
        now = max(each.iteration.number for each in arrivals.values())
        dues = [self._driver.validations.due_step(group, now), *map(self._checkpointer.due_step, group)]
        dues += map(self._driver.snapshot_policy.due_step, group)
        # The dues are iterations and a lease counts updates, of which an iteration has at least one.
        until = min((step + due - now for due in dues if due is not None and due > now), default=None)
        self._last_lease = max(self._last_lease + 1, time.time_ns())  # unlike any of an earlier coordinator's
        lease = _Lease(self._last_lease, group, time.monotonic())
        if until == step + 1 or self._is_wanted_back(lease):
            return
        self._lease = lease
        self._grant(lease, replies, until)

    def _grant(self, lease: _Lease, replies: GateReplies, until: int | None) -> None:
        replicas = self._driver.triage.history.replica_sets(lease.group.numbers)
        orders = self._driver.snapshot_policy.extra_orders(lease.group)
        is_saving = any(reply.snapshot for reply in replies.values())
        if is_saving:
            replies = {number: replace(reply, snapshot=None) for number, reply in replies.items()}
        members = _by_node(lease.group)
        nodes = sorted(members, key=lambda node: node.node_rank or 0)
        for index, node in enumerate(nodes):
            numbers = [member.number for member in members[node]]
            for member in members[node]:
                member.is_leased = True
            own_replies = {number: replies[number] for number in numbers}
            own_replicas = {number: replicas[number] for number in numbers if number in replicas}
            parent = nodes[(index - 1) // FAN_OUT].address if index else None
            children = len(nodes[FAN_OUT * index + 1 : FAN_OUT * (index + 1) + 1])
            own_orders = {number: orders[number] for number in numbers if orders}
            tree = parent, children
            node.link.send(
                Lease(lease.number, own_replies, own_replicas, until, *tree, own_orders, is_saving)
            )

    def _is_wanted_back(self, lease: _Lease) -> bool:
        policy, may_retry = self._driver.snapshot_policy, time.monotonic() - lease.granted > _RETRY_SECONDS

        def is_unusual(member: Trainer) -> bool:
            if not member.alive or member.shared.script_error or policy.is_pressed(member):
                return True
            if policy.has_old_fallback(member):
                return True
            return policy.is_needed(member) and (may_retry or not member.snapshots.no_snapshot)

        return self._quiesce.is_demanded or self._checkpointer.is_due or any(map(is_unusual, lease.group))

    def review(self, group: Group) -> bool:
        """Returns whether the group is under a lease, and recalls one that is no longer wanted."""
        lease = self._lease
        if lease is None or not any(member.is_leased for member in group):
            return False
        if len(group) != len(lease.group) or self._is_wanted_back(lease):
            self._recall(())
        return True
