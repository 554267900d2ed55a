"""The recall, which ends a lease and is part of every freeze in a cluster. No I/O."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from mulligan.protocol import cluster_messages, messages
from mulligan.protocol.gate import NOT_SAVING, GateState, LeaseBuffer

Node = TypeVar("Node", bound=Hashable)
Message = tuple[int, int, object]
"""With the trainer's number and the epoch."""


@dataclass
class Recalled:
    """What the coordinator has to catch up with, in this order. Ranks are named by trainer number."""

    replies: dict[int, messages.GateReply] = field(default_factory=dict)
    """For ranks that still wait at a gate which has opened on another node."""
    buffers: dict[int, tuple[LeaseBuffer, float]] = field(default_factory=dict)
    """Of all ranks of the lease, each with the seconds since its node opened a gate."""
    unheard: list[Message] = field(default_factory=list)


class Recalls(Generic[Node]):
    def __init__(self) -> None:
        self._round = 0
        self._awaited: dict[Node, int] = {}
        """The round of the last Recall that each has been sent, until it has answered that."""
        self._reports: list[cluster_messages.LeaseReport] = []
        self._held: list[Message] | None = None

    @property
    def is_settled(self) -> bool:
        """Whether every node has answered, and so has carried out its earlier orders, such as a freeze."""
        return not self._awaited

    @property
    def is_holding(self) -> bool:
        return self._held is not None

    def start_holding(self) -> None:
        """As a lease ends. What its ranks send from now on must wait for the buffers, which are older."""
        self._held = self._held or []

    def holds(self, message: Message) -> bool:
        """False if the message is to be heard right away."""
        if self._held is not None:
            self._held.append(message)
        return self._held is not None

    def begin(self, nodes: Iterable[Node]) -> cluster_messages.Recall:
        """Returns what to send to them."""
        self._round += 1
        self._awaited |= dict.fromkeys(nodes, self._round)
        return cluster_messages.Recall(self._round)

    def on_report(self, node: Node, report: cluster_messages.LeaseReport) -> bool:
        """Whether that was the last one, so that `finish` is due."""
        if node not in self._awaited:
            return False
        if report.buffers:
            self._reports.append(report)
        if self._awaited[node] == report.round:
            del self._awaited[node]
        return not self._awaited

    def finish(self, gate: GateState) -> Recalled:
        """Commits the last gate that has opened on any node: a rank there may have begun its update."""
        recalled, last_gate = Recalled(), max((report.gate for report in self._reports), default=0)
        saving = next((each.saving for each in self._reports if each.gate == last_gate), NOT_SAVING)
        for report in self._reports:
            for rank, buffer in report.buffers.items():
                if rank not in gate.points:  # it has been removed since
                    continue
                if report.gate < last_gate:
                    recalled.replies[rank] = buffer.open(saving)
                if buffer.opened:
                    gate.commit(rank, buffer.opened, buffer.reply)
                if buffer.order:
                    gate.set_snapshot(rank, *buffer.order.kept)
                recalled.buffers[rank] = buffer, report.age
                recalled.unheard += [(rank, buffer.epoch, message) for message in buffer.pending]
        # Arrivals last: the next gate may open only once the reports and seals of all ranks have been heard.
        recalled.unheard.sort(key=lambda each: isinstance(each[2], messages.Arrival))
        recalled.unheard += self._held or ()
        self._reports, self._held = [], None
        return recalled

    def discard(self) -> None:
        self._awaited, self._reports, self._held = {}, [], None
