"""Opens the gate under a lease. Summaries go up a tree of agents, and the root's `Opened` comes down."""

import time
from collections.abc import Callable, Mapping

from mulligan.agent.cluster.peers import Peers
from mulligan.network.link import Link
from mulligan.protocol.cluster_messages import Lease, LeaseReport, Opened, Summary, WantRecall
from mulligan.protocol.gate import NOT_SAVING, Buffered, LeaseBuffer, NeedsCoordinator, Saving, add_up
from mulligan.protocol.messages import Saved
from mulligan.protocol.trainer import Trainer

_PATIENCE_SECONDS = 1.0
_PATIENCE_STEPS = 2


class TreeBarrier:
    def __init__(self, trainers: Mapping[int, Trainer], peers: Peers, tell: Callable[[object], None]) -> None:
        """`tell` sends to the coordinator."""
        self._trainers, self._peers, self._tell = trainers, peers, tell
        peers.on_summary, peers.on_opened = self.on_summary, self.on_opened
        self.lease: Lease | None = None
        self.buffers: dict[int, LeaseBuffer] = {}
        self._summaries: dict[Link, Summary] = {}
        """A child may have its lease, and arrive, before we have ours."""
        self._gates_opened = 0
        self._has_reported = self._is_stopped = self._wants_recall = False
        self._opened_at = self._step_seconds = 0.0
        self._held_since: float | None = None
        self._saving = NOT_SAVING
        self._affordable_at: dict[int, float] = {}
        """When each trainer can afford its next extra snapshot."""

    def begin(self, lease: Lease) -> None:
        self.lease, self._gates_opened, self._opened_at, self._held_since = lease, 0, time.monotonic(), None
        self._has_reported = self._is_stopped = self._wants_recall = False
        self.buffers = {
            number: LeaseBuffer(
                self._trainers[number].shared.epoch,
                reply,
                order=lease.orders.get(number),
                is_saving=lease.is_saving,
            )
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
        self._ask_for_recall()

    def fence(self, number: int) -> None:
        """The rank is being frozen. The recall follows unasked."""
        self._is_stopped |= number in self.buffers

    def end(self, round_: int) -> LeaseReport:
        age = time.monotonic() - self._opened_at
        report = LeaseReport(round_, self._gates_opened, age, self.buffers, self._saving)
        self.lease, self.buffers, self._gates_opened, self._saving = None, {}, 0, NOT_SAVING
        return report

    def take(self, number: int, epoch: int, message: object) -> bool:
        """False if the message is for the coordinator right away."""
        if isinstance(message, Saved) and message.wait:
            self._affordable_at[number] = time.monotonic() + message.wait
        buffer = self.buffers.get(number)
        if buffer is None or epoch != buffer.epoch or not isinstance(message, Buffered):
            return False
        try:
            buffer.add(message)
        except NeedsCoordinator:
            self.stop()
        self._advance()
        return True

    def review(self, now: float) -> None:
        """Ranks that are held for long may wait for one that will not come. The coordinator can tell."""
        trainers = (self._trainers[number] for number in self.buffers if number in self._trainers)
        if not any(self.buffers[each.number].arrival or each.shared.draining for each in trainers):
            self._held_since = None
        elif self._held_since is None:
            self._held_since = now
        elif now - self._held_since > max(_PATIENCE_SECONDS, _PATIENCE_STEPS * self._step_seconds):
            self._ask_for_recall()

    def _ask_for_recall(self) -> None:
        if self.lease and not self._wants_recall:
            self._wants_recall = True
            self._tell(WantRecall(self.lease.number))

    def _children(self, lease: Lease) -> dict[Link, Summary]:
        awaited = lease.number, self._gates_opened + 1
        return {link: each for link, each in self._summaries.items() if (each.lease, each.gate) == awaited}

    def _advance(self) -> None:
        lease = self.lease
        if lease is None or self._is_stopped or self._has_reported:
            return
        steps = {arrival.step if (arrival := buffer.arrival) else None for buffer in self.buffers.values()}
        children = self._children(lease).values()
        try:
            own = [
                buffer.tallies(lease.replicas.get(number))
                for number, buffer in self.buffers.items()
                if buffer.arrival
            ]
            if None in steps or len(children) < lease.children:
                return
            step, *others = {*filter(None, steps), *(child.step for child in children)} or {0}
            tallies = add_up([*own, *(child.tallies for child in children)])
            if others or step >= (lease.until_step or step + 1) or (tallies and lease.parent is None):
                raise NeedsCoordinator
            now = time.monotonic()
            votes = [each.saving(now >= self._affordable_at.get(n, 0)) for n, each in self.buffers.items()]
            saving = Saving.of_all(votes + [child.saving for child in children])
        except NeedsCoordinator:
            self.stop()
            return
        self._has_reported = True
        if lease.parent:
            self._peers.send(
                lease.parent, Summary(lease.number, self._gates_opened + 1, step, tallies, saving)
            )
        else:
            self.on_opened(Opened(lease.number, self._gates_opened + 1, saving))

    def on_summary(self, link: Link, summary: Summary) -> None:
        self._summaries = {each: old for each, old in self._summaries.items() if old.lease >= summary.lease}
        self._summaries[link] = summary
        self._advance()

    def on_opened(self, opened: Opened) -> None:
        """A node that has stopped leaves it to the coordinator, which learns of it from the others."""
        lease, gate = self.lease, self._gates_opened + 1
        if lease is None or self._is_stopped or (opened.lease, opened.gate) != (lease.number, gate):
            return
        for link in self._children(lease):
            link.send(opened)
        now = time.monotonic()
        self._gates_opened, self._has_reported, self._held_since = opened.gate, False, None
        self._step_seconds, self._opened_at = now - self._opened_at, now
        self._saving = opened.saving
        for number, buffer in self.buffers.items():
            self._trainers[number].send(buffer.open(opened.saving))
