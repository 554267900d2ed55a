"""Opens the gate without the coordinator. Arrivals go up a tree of agents, and the answer comes down."""

import time
from collections.abc import Callable, Mapping

from mulligan.agent.cluster.peers import Peers
from mulligan.network.links import Link
from mulligan.protocol import cluster_messages, lease_buffer
from mulligan.protocol.cluster_messages import Opened, Summary
from mulligan.protocol.lease_buffer import LeaseBuffer, NeedsCoordinator
from mulligan.protocol.trainer import Trainer

_PATIENCE_SECONDS = 1.0
_PATIENCE_STEPS = 2


class TreeBarrier:
    def __init__(self, trainers: Mapping[int, Trainer], peers: Peers, tell: Callable[[object], None]) -> None:
        """`tell` sends to the coordinator."""
        self._trainers, self._peers, self._tell = trainers, peers, tell
        peers.on_summary, peers.on_opened = self._on_summary, self._on_opened
        self.lease: cluster_messages.Lease | None = None
        self.buffers: dict[int, LeaseBuffer] = {}
        self._below: dict[Link, Summary] = {}
        """A child may have its lease, and arrive, before we have ours."""
        self._turn = 0
        self._has_reported = self._is_stopped = self._has_complained = False
        self._opened_at = self._step_seconds = 0.0
        self._held_since: float | None = None

    def begin(self, lease: cluster_messages.Lease) -> None:
        self.lease, self._turn, self._opened_at, self._held_since = lease, 0, time.monotonic(), None
        self._has_reported = self._is_stopped = self._has_complained = False
        self.buffers = {
            number: LeaseBuffer(self._trainers[number].shared.epoch, reply)
            for number, reply in lease.replies.items()
            if number in self._trainers
        }
        if len(self.buffers) < len(lease.replies):
            self.stop()
        if lease.parent:
            self._peers.connect(lease.parent)

    def stop(self) -> None:
        """No further gate opens here under this lease."""
        self._is_stopped = True
        self._complain()

    def fence(self, number: int) -> None:
        self._is_stopped |= number in self.buffers

    def end(self, round_: int) -> cluster_messages.LeaseReport:
        report = cluster_messages.LeaseReport(
            round_, self._turn, time.monotonic() - self._opened_at, self.buffers
        )
        self.lease, self.buffers, self._turn = None, {}, 0
        return report

    def take(self, number: int, epoch: int, message: object) -> bool:
        """False if the message is for the coordinator right away."""
        buffer = self.buffers.get(number)
        if buffer is None or epoch != buffer.epoch or not isinstance(message, lease_buffer.Said):
            return False
        try:
            buffer.add(message)
        except NeedsCoordinator:
            self.stop()
        self._advance()
        return True

    def review(self, now: float) -> None:
        """Ranks that are held for long may wait for one that will not come. The referee can tell."""
        trainers = (self._trainers[number] for number in self.buffers if number in self._trainers)
        if not any(self.buffers[each.number].arrival or each.shared.draining for each in trainers):
            self._held_since = None
        elif self._held_since is None:
            self._held_since = now
        elif now - self._held_since > max(_PATIENCE_SECONDS, _PATIENCE_STEPS * self._step_seconds):
            self._complain()

    def _complain(self) -> None:
        if self.lease and not self._has_complained:
            self._has_complained = True
            self._tell(cluster_messages.WantRecall(self.lease.number))

    def _children(self, lease: cluster_messages.Lease) -> dict[Link, Summary]:
        awaited = lease.number, self._turn + 1
        return {link: each for link, each in self._below.items() if (each.lease, each.turn) == awaited}

    def _advance(self) -> None:
        lease = self.lease
        if lease is None or self._is_stopped or self._has_reported:
            return
        steps = {arrival.step if (arrival := buffer.arrival) else None for buffer in self.buffers.values()}
        children = self._children(lease).values()
        try:
            own = [
                buffer.tallies(lease.twins.get(number))
                for number, buffer in self.buffers.items()
                if buffer.arrival
            ]
            if None in steps or len(children) < lease.children:
                return
            step, *others = {*filter(None, steps), *(child.step for child in children)} or {0}
            tallies = lease_buffer.add_up([*own, *(child.tallies for child in children)])
            if others or step >= (lease.until_step or step + 1) or (tallies and lease.parent is None):
                raise NeedsCoordinator
        except NeedsCoordinator:
            self.stop()
            return
        self._has_reported = True
        if lease.parent:
            self._peers.send(lease.parent, Summary(lease.number, self._turn + 1, step, tallies))
        else:
            self._on_opened(Opened(lease.number, self._turn + 1))

    def _on_summary(self, link: Link, summary: Summary) -> None:
        self._below = {each: old for each, old in self._below.items() if old.lease >= summary.lease}
        self._below[link] = summary
        self._advance()

    def _on_opened(self, opened: Opened) -> None:
        """A node that has stopped leaves it to the coordinator, which learns of it from the others."""
        lease = self.lease
        if lease is None or self._is_stopped or (opened.lease, opened.turn) != (lease.number, self._turn + 1):
            return
        for link in self._children(lease):
            link.send(opened)
        now = time.monotonic()
        self._turn, self._has_reported, self._held_since = opened.turn, False, None
        self._step_seconds, self._opened_at = now - self._opened_at, now
        for number, buffer in self.buffers.items():
            buffer.open()
            self._trainers[number].send(buffer.reply)
