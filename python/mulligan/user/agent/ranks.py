"""The ranks of one start of the command, and the gate that keeps them in step."""

from dataclasses import dataclass
from typing import Any

from mulligan.job.machine import Machine
from mulligan.user import messages
from mulligan.user.agent.connections import Connection
from mulligan.user.agent.planner import RankRecord

_CHANGED_OUTSIDE = "the step changes replicated state outside the update, so only periodic checkpoints hold"
_CHANGES_PRIVATE = "the update changes private state, so a fault inside it needs a periodic checkpoint"


@dataclass(eq=False, kw_only=True)
class Rank(RankRecord):
    number: int
    gpu: str
    connection: Connection
    waiting: messages.Arrived | None = None
    """Its message, while it waits at the gate."""
    has_left: bool = False
    saved: messages.StateSaved | messages.SaveFailed | None = None

    @property
    def step(self) -> int | None:
        return self.reached.step if self.reached else None

    @property
    def flaw(self) -> str | None:
        """What the script does that weakens this rank's protection."""
        if self.passed and self.passed.inputs is None:
            return _CHANGED_OUTSIDE
        return _CHANGES_PRIVATE if self.update_changes_private else None

    def note(self, reached: messages.Reached) -> None:
        self.update_changes_private |= self.passed is not None and reached.private is not None
        self.reached = reached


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

    def has_replica(self, rank: Rank) -> bool:
        """As of the last gate."""
        inputs = [other.passed.inputs for other in self.values() if other is not rank and other.passed]
        return bool(rank.passed and rank.passed.inputs and rank.passed.inputs in inputs)

    def open_gate(self) -> None:
        assert self.step is not None
        self.step += 1
        for rank in self.values():
            rank.passed, rank.waiting = rank.waiting, None

    def send(self, message: object) -> None:
        for rank in self.values():
            rank.connection.send(message)

    @property
    def flaw(self) -> str | None:
        return next((rank.flaw for rank in self.values() if rank.flaw), None)

    def status(self, rank: Rank, machine: Machine, has_checkpoint: bool) -> dict[str, Any]:
        """How well the rank is protected, for `mulligan status`."""
        has_replica = self.has_replica(rank)
        lack = "no other rank has the same checksums" if rank.passed else "it has not finished a step yet"
        return {
            "rank": rank.number,
            "step": rank.step or 0,
            "gpu": machine.gpus.index(rank.gpu) if rank.gpu in machine.gpus else -1,
            "gpu_uuid": rank.gpu,
            "trainer_pid": rank.connection.pid,
            "proxy_pid": 0,
            "protection": "peer" if has_replica else "disk" if has_checkpoint else "none",
            "protection_reason": rank.flaw or ("" if has_replica else lack),
            "private_bytes": len(rank.passed.private) if rank.passed else 0,
        }
