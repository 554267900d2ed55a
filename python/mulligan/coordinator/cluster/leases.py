"""In a job of several nodes, leases the gate to the agents while steps are routine."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from mulligan.coordinator.checkpointing.checkpointer import Checkpointer
from mulligan.coordinator.cluster.remote import RemoteHost
from mulligan.coordinator.ranks import Ranks
from mulligan.coordinator.sdc.triage import Triage
from mulligan.coordinator.steps.quiesce import Quiesce
from mulligan.coordinator.steps.snapshot_policy import SnapshotPolicy
from mulligan.coordinator.steps.validation import Validations
from mulligan.protocol import cluster_messages, messages, wire
from mulligan.protocol.gate import Gates
from mulligan.protocol.lease_buffer import LeaseBuffer
from mulligan.protocol.points import Holdings
from mulligan.protocol.trainer import Trainer

FAN_OUT = 16
_RETRY_SECONDS = 10.0  # after which a snapshot for which there was no room is considered again


@dataclass(frozen=True)
class _Lease:
    number: int
    group: Sequence[Trainer]
    granted: float


def _hosts_of(trainers: Iterable[Trainer]) -> dict[RemoteHost, list[Trainer]]:
    hosts: dict[RemoteHost, list[Trainer]] = {}
    for trainer in trainers:
        hosts.setdefault(cast(RemoteHost, trainer.host), []).append(trainer)
    return hosts


class Leases:
    def __init__(
        self,
        ranks: Ranks,
        gates: Gates,
        quiesce: Quiesce,
        snapshot_policy: SnapshotPolicy,
        validations: Validations,
        triage: Triage,
        checkpointer: Checkpointer,
        hear: Callable[[Trainer, int, object], None],
    ) -> None:
        self._ranks, self._gates, self._quiesce, self._triage = ranks, gates, quiesce, triage
        self._snapshot_policy, self._validations = snapshot_policy, validations
        self._checkpointer, self._hear = checkpointer, hear
        self._lease: _Lease | None = None
        self._last_lease = self._round = 0
        self._awaited: dict[RemoteHost, int] = {}
        """The round of the last Recall that each has been sent, until it has answered that."""
        self._accounts: list[cluster_messages.LeaseReport] = []
        self._queue: list[tuple[Trainer, int, object]] | None = None
        """News that must wait until the accounts of a lease are in."""
        self._is_catching_up = False
        self._settled = asyncio.Event()
        self._settled.set()

    @property
    def is_deferring(self) -> bool:
        return self._queue is not None

    def discard(self) -> None:
        self._lease, self._queue, self._accounts, self._awaited = None, None, [], {}
        self._settled.set()

    def defers(self, trainer: Trainer, epoch: int, message: object) -> bool:
        """Whether it has taken the message, for the coordinator to hear once the recall is over."""
        if self._queue is not None:
            self._queue.append((trainer, epoch, message))
        return self._queue is not None

    def on_freeze(self, group: Sequence[Trainer]) -> None:
        self._recall(_hosts_of(group))

    async def settle(self) -> None:
        if self._lease:
            self._recall(())
        while self._awaited:
            await self._settled.wait()

    def defer_messages(self) -> None:
        """Until `take_over`."""
        self._queue = []

    def take_over(self, leased: Sequence[Trainer]) -> None:
        """From a coordinator that has died. Every node is recalled, whatever it holds."""
        self._queue = self._queue or []
        for trainer in leased:
            trainer.is_leased = True
        self._recall(_hosts_of(self._ranks))

    def on_complaint(self, lease: int) -> None:
        if self._lease and self._lease.number == lease:
            self._recall(())

    def on_lease_report(self, host: RemoteHost, report: cluster_messages.LeaseReport) -> None:
        if host not in self._awaited:
            return
        if report.buffers:
            self._accounts.append(report)
        if self._awaited[host] == report.round:
            del self._awaited[host]
            self._finish_recall()

    def _recall(self, hosts: Collection[RemoteHost]) -> None:
        lease, self._lease = self._lease, None
        if lease:
            hosts, self._queue = {*hosts, *_hosts_of(lease.group)}, []
        self._round += 1
        recall = wire.pack(cluster_messages.Recall(self._round))
        for host in hosts:
            self._awaited[host] = self._round
            host.link.send(recall)
        self._settled.clear()
        self._finish_recall()

    def _finish_recall(self) -> None:
        if self._awaited:
            return
        accounts, queue, self._accounts, self._queue = self._accounts, self._queue or [], [], None
        self._settled.set()
        turn, said = max((report.turn for report in accounts), default=0), []
        for report in accounts:
            for number, buffer in report.buffers.items():
                if trainer := self._ranks.get(number):
                    self._fold(trainer, buffer, report, is_behind=report.turn < turn)
                    said += [(trainer, buffer.epoch, message) for message in buffer.said]
        # Arrivals last: a gate opens only on the marks and seals of all ranks, and may lend itself again.
        said.sort(key=lambda news: isinstance(news[2], messages.Arrival))
        self._is_catching_up = True
        for news in (*said, *queue):
            self._hear(*news)
        self._is_catching_up = False

    def _fold(
        self, trainer: Trainer, buffer: LeaseBuffer, report: cluster_messages.LeaseReport, is_behind: bool
    ) -> None:
        """As if the coordinator had opened those gates. One that has opened anywhere opens everywhere."""
        trainer.is_leased = False
        if is_behind:
            buffer.open()
            trainer.send(buffer.reply)
        if (arrival := buffer.opened) is None:
            return
        updates, number = trainer.updates, trainer.number
        updates.live_bytes, updates.reason = arrival.live_bytes, arrival.reason
        updates.joint_step, updates.update_time = arrival.step, time.monotonic() - report.age
        if buffer.reply.opened:
            snapshot = self._gates.holdings[number].snapshot
            self._gates.holdings[number] = Holdings(snapshot, arrival.point, arrival.inputs, arrival.seal)
        if buffer.epoch == trainer.shared.epoch:
            for mark in buffer.marks:
                self._triage.history.add(number, mark)
            if not self._triage.history.has_weights(number):  # a new coordinator knows no twins
                finished = [mark for mark in buffer.marks if mark.after is not None]
                if finished:
                    self._triage.history.accept({number: finished[-1]})

    def consider(
        self, arrivals: Mapping[int, messages.Arrival], replies: Mapping[int, messages.GateReply]
    ) -> None:
        group = [self._ranks[number] for number in arrivals]
        kinds = {(each.at_update, each.step, bool(each.point)) for each in arrivals.values()}
        (at_update, step, _), *others = kinds
        is_routine = at_update and not others and not any(reply.snapshot for reply in replies.values())
        is_busy = self._lease or self._awaited or self._is_catching_up or self._gates.saving
        if not is_routine or is_busy or len(group) < 2 or self._triage.suspicion_of(group):
            return
        now = max(each.iteration.number for each in arrivals.values())
        dues = [self._validations.due_step(group, now)]
        dues += [
            due(member)
            for member in group
            for due in (self._snapshot_policy.due_step, self._checkpointer.due_step)
        ]
        # The dues are iterations and a lease counts updates, of which an iteration has at least one.
        until = min((step + due - now for due in dues if due is not None and due > now), default=None)
        self._last_lease = max(self._last_lease + 1, time.time_ns())  # unlike any of an earlier coordinator's
        lease = _Lease(self._last_lease, group, time.monotonic())
        if until == step + 1 or self._is_wanted_back(lease):
            return
        self._lease = lease
        self._grant(lease, replies, until)

    def _grant(self, lease: _Lease, replies: Mapping[int, messages.GateReply], until: int | None) -> None:
        classes = {member.number: self._triage.history.class_of(member.number) for member in lease.group}
        sizes = Counter(classes.values())
        twins = {
            n: (name, sizes[name]) for n, name in classes.items() if name is not None and sizes[name] > 1
        }
        members = _hosts_of(lease.group)
        hosts = sorted(members, key=lambda host: host.seat or 0)
        for index, host in enumerate(hosts):
            numbers = [member.number for member in members[host]]
            for member in members[host]:
                member.is_leased = True
            host.link.send(
                cluster_messages.Lease(
                    lease.number,
                    {number: replace(replies[number], next_turn=None) for number in numbers},
                    {number: twins[number] for number in numbers if number in twins},
                    until,
                    hosts[(index - 1) // FAN_OUT].address if index else None,
                    len(range(FAN_OUT * index + 1, min(FAN_OUT * (index + 1) + 1, len(hosts)))),
                )
            )

    def _is_wanted_back(self, lease: _Lease) -> bool:
        may_retry = time.monotonic() - lease.granted > _RETRY_SECONDS
        return (
            self._quiesce.is_demanded
            or self._checkpointer.is_due
            or any(
                not member.alive
                or member.shared.script_error
                or self._snapshot_policy.is_pressed(member)
                or (
                    self._snapshot_policy.is_needed(member)
                    and (may_retry or not member.snapshots.no_snapshot)
                )
                for member in lease.group
            )
        )

    def review(self, group: Sequence[Trainer]) -> bool:
        """Returns whether the group is under a lease, and recalls one that is no longer wanted."""
        lease = self._lease
        if lease is None or not any(member.is_leased for member in group):
            return False
        if len(group) != len(lease.group) or self._is_wanted_back(lease):
            self._recall(())
        return True
