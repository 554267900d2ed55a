"""The ranks of one start of the command, and the gate that keeps them in step."""

from dataclasses import dataclass, field
from typing import Any

from mulligan.job.machine import Machine
from mulligan.user import messages
from mulligan.user.agent.connections import Connection
from mulligan.user.agent.planner import RankRecord

_CHANGED_OUTSIDE = "the step changes replicated state outside the update, so only periodic checkpoints hold"
_CHANGES_PRIVATE = "the update changes private state, so a fault inside it needs a periodic checkpoint"


@dataclass(eq=False)
class Rank:
    number: int
    gpu: str
    connection: Connection
    record: RankRecord = field(default_factory=RankRecord)
    waiting: messages.Arrived | None = None
    """At the gate."""
    has_left: bool = False
    saved: messages.StateSaved | messages.SaveFailed | None = None

    @property
    def step(self) -> int | None:
        return self.record.reached.step if self.record.reached else None

    @property
    def flaw(self) -> str | None:
        """What the script does that weakens this rank's protection."""
        if self.record.passed and self.record.passed.inputs is None:
            return _CHANGED_OUTSIDE
        return _CHANGES_PRIVATE if self.record.update_changes_private else None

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

    @property
    def flaw(self) -> str | None:
        return next((rank.flaw for rank in self.values() if rank.flaw), None)

    def status(self, machine: Machine, has_checkpoint: bool) -> list[dict[str, Any]]:
        """How well each rank is protected, for `mulligan status`."""
        views = []
        for number, rank in sorted(self.items()):
            has_replica = bool(self.replicas_of(rank))
            record = rank.record
            private = record.passed.private if record.passed else b""
            lack = (
                "no other rank has the same checksums" if record.passed else "it has not finished a step yet"
            )
            views.append(
                {
                    "rank": number,
                    "step": rank.step or 0,
                    "gpu": machine.gpus.index(rank.gpu) if rank.gpu in machine.gpus else -1,
                    "gpu_uuid": rank.gpu,
                    "trainer_pid": rank.connection.pid,
                    "proxy_pid": 0,
                    "protection": "peer" if has_replica else "disk" if has_checkpoint else "none",
                    "protection_reason": rank.flaw or ("" if has_replica else lack),
                    "private_bytes": len(private),
                }
            )
        return views
