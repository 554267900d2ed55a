"""What a trainer and the agent say to each other, over a socket in the job folder. Tags from 300.

A step number names a recovery point: the state before that step's body, after the update of the one before.
"""

from dataclasses import dataclass
from pathlib import Path

from mulligan.faults import FaultKind
from mulligan.protocol.wire import Message


@dataclass(frozen=True)
class File:
    path: Path
    bytes: int
    sha256: str


# From a trainer.


class Registered(Message, tag=300):
    rank: int
    world_size: int
    gpu: str
    """Its UUID, or nothing."""


class Reached(Message, tag=301):
    """The device has finished an update, or the load."""

    step: int
    checksum: str
    """Of the replicated state."""
    private: bytes | None
    """None if it is as it was at the gate."""


class Arrived(Message, tag=302):
    """The device has finished the step's body, and the trainer waits at the gate before the update."""

    step: int
    inputs: str | None
    """A checksum of the replicated state and the gradients. None if the body has changed that state."""
    private: bytes


class Allowed(Message, tag=303):
    seconds: float


class Incompatible(Message, tag=304):
    problem: str
    name: str
    detail: str


class Left(Message, tag=305):
    """The loop is over, and the trainer waits for the last checkpoint."""


class Interrupted(Message, tag=306):
    """By an exception or SIGTERM, which the trainer holds back until it is released."""

    fault: FaultKind | None
    """The kind of fault that it looks like."""
    detail: str


class Saving(Message, tag=307):
    """A sign of life."""


class StateSaved(Message, tag=308):
    file: File


class SaveFailed(Message, tag=309):
    path: Path
    reason: str


# From the agent.


class LoadState(Message, tag=310):
    step: int
    files: tuple[File, File] | None
    """The replicated and the private state. None at the job's beginning."""


class Update(Message, tag=311):
    """The gate is open."""

    then_wait: bool
    """For a Continue, so that a checkpoint can be taken."""


class Continue(Message, tag=312):
    pass


class SaveState(Message, tag=313):
    step: int
    path: Path


class Release(Message, tag=314):
    """There is no fault: the trainer goes on, or ends, as it would without Mulligan."""
