"""An agent with one rank and no GPU. It says to the coordinator what a real one does, and nothing else."""

import dataclasses
import struct
import time
from collections.abc import Callable

from mulligan.faults import FaultKind
from mulligan.job.settings import Cluster
from mulligan.network.link import Link
from mulligan.protocol import cluster_messages, messages, orders, wire
from mulligan.protocol.gate import LeaseBuffer
from mulligan.protocol.points import (
    Communicator,
    Count,
    Iteration,
    Objects,
    Point,
    RecoveryPoints,
    Seal,
    Segment,
    unpack_blocks,
)
from mulligan.protocol.wire import Packed

TENSORS, _PRIVATE, _SEGMENTS = 100, 10, 10
_MIB = 1 << 20
_STEP_BYTES = 1 << 16
_WEIGHTS, _SAVED = (
    unpack_blocks(b"".join(struct.pack("QQ", (start + each) * _MIB, _MIB) for each in range(count)))
    for start, count in ((1 << 24, TENSORS), (1 << 25, _PRIVATE))
)
_MEMORY = tuple(Segment((1 << 44) + (each << 30), 1 << 30, 0) for each in range(_SEGMENTS))
_NAME = "0123456789abcdef"
_RESTORE = wire.encode(messages.Restore(Point(), False, (), (), frozenset(), 0))[:4]
_ABORT = wire.encode(messages.Abort(0, (), frozenset()))[:4]


def sums_after(step: int, count: int = TENSORS) -> tuple[int, ...]:
    return tuple((step * count + each + 1) * 0x9E3779B97F4A7C15 % 2**64 for each in range(count))


class StandIn:
    def __init__(self, cluster: Cluster, port: int, on_event: Callable[[str], None]) -> None:
        """`on_event` is told "joined", "leased", "planned" or "released"."""
        self.cluster, self._port, self._on_event = cluster, port, on_event
        self.on_keepalive: Callable[[cluster_messages.Keepalive], None] = lambda keepalive: None
        self.plan: Packed | None = None
        self.planned_at = 0.0
        self._number = 0
        self._stats = cluster_messages.RankStats(step=2, steps_logged=2, iteration=2, proxy_pid=1, gpus=(0,))
        self._lease: cluster_messages.Lease | None = None
        self._round = 0
        self._lease_report: tuple[object, ...] = ()
        self._report = wire.pack(None)

    def greet(self, link: Link) -> None:
        self._link, link.on_message = link, self._hear
        link.on_question = lambda order: orders.Replaced()
        name, room = self.cluster.name, 1 << 40
        link.send(cluster_messages.Hello(name, "", self.cluster, self._port, (), (name,), 1, room, 0))

    @property
    def step(self) -> int:
        return self._stats.step

    def point(self) -> Point:
        """Just after the update that has begun this step."""
        step, rank = self.step, self.cluster.rank
        world = Communicator(_NAME, rank, 0, (), Count(self.cluster.nodes, step, 0, rank))
        objects, sums = Objects(_MEMORY, {0: world}), sums_after(step + rank, _PRIVATE)
        point = Point(step * _STEP_BYTES, step, step, step, objects, _SAVED, sums, replicated=_WEIGHTS)
        return dataclasses.replace(point, iteration=Iteration(step))

    def meet(self) -> None:
        """A step at whose gate the coordinator presides."""
        self.heartbeat(self._take_step())

    def run_ahead(self) -> None:
        """The rest of that step, and one more under the lease.

        It also encodes what it will say after a fault, which thousands of real nodes do all at once.
        """
        assert self._lease
        buffer = LeaseBuffer(self._stats.epoch, self._lease.replies[self._number])
        for message in (*self._after_update, self._take_step()):
            buffer.add(message)
        buffer.open()
        for message in self._after_update:
            buffer.add(message)
        lease_report = cluster_messages.LeaseReport(self._round + 1, 1, 0.0, {self._number: buffer})
        self._lease_report = self._fenced_heartbeat(), wire.pack(lease_report)
        self._report = self._fenced_heartbeat(messages.Report(sums_after(self.step)))

    def fail(self) -> None:
        self._report = self._fenced_heartbeat(messages.Report((None,) * TENSORS))
        self.heartbeat(messages.Failed(FaultKind.KILL, "its proxy has died"))

    def heartbeat(self, *sent: object) -> None:
        self._link.send(self._heartbeat(self._stats, sent))

    def _fenced_heartbeat(self, *sent: object) -> Packed:
        return wire.pack(self._heartbeat(dataclasses.replace(self._stats, epoch=self._stats.epoch + 1), sent))

    def _heartbeat(
        self, stats: cluster_messages.RankStats, sent: tuple[object, ...]
    ) -> cluster_messages.Heartbeat:
        packed = tuple((self._number, stats.epoch, wire.pack(each)) for each in sent)
        return cluster_messages.Heartbeat({self._number: stats} if self._number else {}, packed)

    def _take_step(self) -> messages.Arrival:
        stats = self._stats
        stats.step = stats.steps_logged = stats.iteration = stats.progress = step = stats.step + 1
        stats.tail = stats.dispatched = step * _STEP_BYTES
        point = self.point()
        stats.comms = {0: cluster_messages.Comm(point.objects.counts[_NAME], 600_000, 0)}
        mark = messages.ChecksumReport(step - 1, (), step - 1, step, self.cluster.rank)
        self._after_update = messages.Sealed(point.position, sums_after(step)), mark
        return messages.Arrival(
            point.objects.counts, step, TENSORS * _MIB, True, point, step, iteration=point.iteration
        )

    def _attach(self, assigned: cluster_messages.Assigned) -> None:
        """As a rank that has been resumed, has a snapshot and has passed its validation."""
        self._number, rank, nodes = assigned.first_number + 1, self.cluster.rank, self.cluster.nodes
        point = self.point()
        held = RecoveryPoints(
            dataclasses.replace(point, replicated=()), point, 2, Seal(point, sums_after(2), True)
        )
        state = orders.PersistedRankState(held, validated="passed", next_validation=1 << 30)
        joins = {0: messages.Join(_NAME, rank, nodes, slot=0)}
        self._link.send(
            cluster_messages.Heartbeat({}, command_state=cluster_messages.CommandState(is_running=True)),
            cluster_messages.Attached(self._number, 1, 1 << 30, rank, True, nodes, joins, self._stats, state),
        )

    def _hear(self, message: object) -> None:
        match message:
            case cluster_messages.Send(_, packed) if packed.data.startswith(_RESTORE):
                self.plan, self.planned_at = packed, time.monotonic()
                self._on_event("planned")
            case cluster_messages.Send(_, packed) if packed.data.startswith(_ABORT):
                self._link.send(self._report)
            case cluster_messages.Send(_, packed):
                self._obey(wire.unpack(packed))
            case orders.Freeze(_, epoch):
                self._stats.epoch = epoch
            case cluster_messages.Recall(round_):
                assert round_ == self._round + 1 or not self._lease_report
                self._link.send(*self._lease_report or [cluster_messages.LeaseReport(round_)])
                self._round, self._lease_report, self._lease = round_, (), None
            case cluster_messages.Keepalive():
                self.on_keepalive(message)
            case cluster_messages.Lease():
                self._lease = message
                self._on_event("leased")
            case cluster_messages.Assigned():
                self._attach(message)
            case orders.Rename():
                self._on_event("joined")

    def _obey(self, message: object) -> None:
        match message:
            case messages.Replay():
                self.heartbeat(messages.CaughtUp(0, range(0)))
            case messages.Release():
                self._on_event("released")
