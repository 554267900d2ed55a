"""What an agent tells the coordinator of its trainers, and what it keeps for the coordinator's successor."""

import asyncio
import dataclasses
import operator
import time
from collections.abc import Callable, Iterable, Mapping

from mulligan import messages, orders
from mulligan.agent.trainer import LocalTrainer
from mulligan.channel import read_count
from mulligan.cluster import protocol
from mulligan.cluster.express import Express
from mulligan.cluster.peers import Peers
from mulligan.cluster.protocol import CODEC, Gauge, Life
from mulligan.network.links import Link
from mulligan.network.wire import Packed
from mulligan.points import Holdings, Point
from mulligan.referee.stalls import owes_progress

_STALL_SECONDS = 0.3
_copy = operator.attrgetter(*protocol.COPIED)


@dataclasses.dataclass
class _Record:
    standing: orders.Standing
    offered: Point | None = None
    ended: orders.Ended | None = None
    doubted: set[int] = dataclasses.field(default_factory=set)
    is_doubt_saved: bool = False
    strikes: list[tuple[int, int, Packed]] = dataclasses.field(default_factory=list)
    alarms: list[tuple[int, int, Packed]] = dataclasses.field(default_factory=list)
    """Faults that no coordinator has acted on. The one that was told may have died."""
    progress: int = -1
    progress_at: float = 0.0
    collectives: Mapping[str, Mapping[int, str]] | None = None


class Uplink:
    def __init__(
        self,
        trainers: Mapping[int, LocalTrainer],
        peers: Peers,
        life: Callable[[], Life],
        progress: Callable[[], float | None],
    ) -> None:
        self._trainers, self._life, self._progress = trainers, life, progress
        self.express = Express(trainers, peers, self.tell)
        self.link: Link | None = None
        self._records: dict[int, _Record] = {}
        self._news: list[tuple[int, int, Packed]] = []
        self._told_life = Life()

    def greet(self, link: Link, hello: protocol.Hello) -> None:
        self.link, self._told_life = link, self._life()
        known = tuple(
            self._describe(trainer) for trainer in self._trainers.values() if trainer.number in self._records
        )
        link.send(dataclasses.replace(hello, life=self._told_life, trainers=known))
        self._news = [news for record in self._records.values() for news in (*record.strikes, *record.alarms)]
        self.pulse()

    def tell(self, message: object) -> None:
        """After the news so far."""
        self._flush()
        if self.link:
            self.link.send(message)

    def pulse(self) -> None:
        self._records = {number: each for number, each in self._records.items() if number in self._trainers}
        self._send_pulse(self._records)

    def begin_lease(self, lease: protocol.Lease) -> None:
        for record in self._records.values():
            record.alarms.clear()
        self.express.begin(lease)

    def fence(self, number: int) -> None:
        self.express.fence(number)
        if record := self._records.get(number):
            record.alarms.clear()

    def recall(self, round_: int) -> None:
        account = self.express.end(round_)
        if account.tabs:
            self.pulse()
        self.tell(account)

    def hold(self, held: protocol.Held) -> None:
        if record := self._records.get(held.number):
            record.standing = held.standing

    def on_attach(self, trainer: LocalTrainer, standing: orders.Standing) -> None:
        record = self._records[trainer.number] = _Record(standing)
        self.tell(self._describe(trainer))
        record.standing = dataclasses.replace(standing, holdings=Holdings(standing.holdings.snapshot))

    def on_news(self, trainer: LocalTrainer, epoch: int, message: object) -> None:
        if (record := self._records.get(trainer.number)) is None:
            return
        match message:
            case messages.Saved(snapshot=Point() as snapshot):
                record.offered = snapshot
            case messages.Unreplayable(reason):
                record.standing = dataclasses.replace(record.standing, unreplayable=reason)
            case messages.Doubt():
                record.doubted.add(message.slot)
                record.is_doubt_saved = bool(
                    trainer.restored and trainer.has_saved(trainer.restored, message)
                )
            case messages.CaughtUp():
                record.alarms.clear()
            case orders.Ended():
                record.ended = message
        if self.express.take(trainer.number, epoch, message):
            return
        if not self._news:
            asyncio.get_running_loop().call_soon(self._flush)
        self._news.append((trainer.number, epoch, CODEC.pack(message)))
        if isinstance(message, messages.Struck):
            record.strikes.append(self._news[-1])
        elif isinstance(message, messages.Failed | messages.Stop):
            record.alarms.append(self._news[-1])

    def _flush(self) -> None:
        if self._news:
            self._send_pulse({number for number, _, _ in self._news})

    def _send_pulse(self, numbers: Iterable[int]) -> None:
        news, self._news = tuple(self._news), []
        # With no connection, only what must not be lost is queued.
        life = self._life()
        if self.link and (news or life != self._told_life or self.link.is_connected):
            gauges = {
                n: self._gauge(self._trainers[n])
                for n in numbers
                if n in self._trainers and n in self._records
            }
            self.link.send(
                protocol.Pulse(gauges, news, None if life == self._told_life else life, self._progress())
            )
            self._told_life = life

    def _describe(self, trainer: LocalTrainer) -> protocol.Attached:
        record, lease = self._records[trainer.number], self.express.lease
        return protocol.Attached(
            trainer.number,
            trainer.pid,
            trainer.log_bytes,
            trainer.rank,
            trainer.is_named,
            trainer.world_size,
            trainer.communicators,
            self._gauge(trainer),
            record.standing,
            record.offered,
            lease.number if lease and trainer.number in self.express.tabs else 0,
            record.ended,
        )

    def _gauge(self, trainer: LocalTrainer) -> Gauge:
        shared, record, now = trainer.shared, self._records[trainer.number], time.monotonic()
        gauge = Gauge(*_copy(shared))
        gauge.proxy_pid, gauge.gpus = trainer.proxy_pid, tuple(trainer.gpus)
        for slot in trainer.communicators:
            comm = shared.comms[slot]
            gauge.comms[slot] = protocol.Comm(read_count(comm), comm.timeout_ms, comm.error)
        gauge.done = {slot: shared.done[slot] for slot in record.doubted}
        gauge.is_doubt_saved, gauge.timings = record.is_doubt_saved, tuple(trainer.take_timings())
        if record.progress != gauge.progress:
            record.progress, record.progress_at, record.collectives = gauge.progress, now, None
        elif (
            record.collectives is None
            and now - record.progress_at > _STALL_SECONDS
            and owes_progress(trainer)
        ):
            snapshot = record.standing.holdings.snapshot
            record.collectives = trainer.latest_collectives([snapshot.position] if snapshot else [])
        gauge.collectives = record.collectives
        return gauge
