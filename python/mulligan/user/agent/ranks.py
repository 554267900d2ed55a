"""The ranks of one start of the command, and the gate that keeps them in step."""

from dataclasses import dataclass, field

from mulligan.user import messages
from mulligan.user.agent.connections import Connection
from mulligan.user.agent.planner import RankRecord


@dataclass(eq=False)
class Rank:
    number: int
    gpu: str
    connection: Connection
    record: RankRecord = field(default_factory=RankRecord)
    waiting: messages.Arrived | None = None
    """At the gate."""
    has_left: bool = False
    saved: messages.Saved | messages.NotSaved | None = None

    @property
    def step(self) -> int | None:
        return self.record.reached.step if self.record.reached else None

    def note(self, reached: messages.Reached) -> None:
        self.record.update_changes_private |= self.record.passed is not None and reached.private is not None
        self.record.reached = reached


class Ranks(dict[int, Rank]):
    world_size = 0
    step: int | None = None
    """The recovery point that every rank holds, or will once its update is over. None before the load."""

    @property
    def is_complete(self) -> bool:
        return 0 < len(self) == self.world_size

    @property
    def have_reached(self) -> bool:
        return self.step is not None and all(rank.step == self.step for rank in self.values())

    @property
    def have_left(self) -> bool:
        return self.is_complete and all(rank.has_left for rank in self.values())

    def records(self) -> dict[int, RankRecord]:
        return {number: rank.record for number, rank in self.items()}

    def replicas_of(self, rank: Rank) -> list[Rank]:
        """As of the last gate."""
        inputs = {other: other.record.passed and other.record.passed.inputs for other in self.values()}
        return [
            other for other in inputs if other is not rank and inputs[rank] and inputs[other] == inputs[rank]
        ]

    def open_gate(self) -> None:
        assert self.step is not None
        self.step += 1
        for rank in self.values():
            rank.record.passed, rank.waiting = rank.waiting, None

    def send(self, message: object) -> None:
        for rank in self.values():
            rank.connection.send(message)
