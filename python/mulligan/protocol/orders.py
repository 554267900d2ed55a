"""What the coordinator has a node do, and the answers. Trainers are named by number."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from mulligan.errors import MulliganError
from mulligan.protocol.points import Block, Holdings, Point
from mulligan.protocol.routes import Endpoint, Part, Route, Survey

Answer = TypeVar("Answer")


class Exited(MulliganError):
    """A trainer has gone, and took its part of the job with it."""


class Order(Generic[Answer]):
    pass


@dataclass(frozen=True)
class ForTrainer(Order[Answer]):
    number: int


# For a trainer's channel and memory.


@dataclass(frozen=True)
class Fence(ForTrainer[None]):
    """Nothing that it computes in an earlier epoch is delivered from now on."""

    epoch: int


@dataclass(frozen=True)
class Trim(ForTrainer[None]):
    position: int


@dataclass(frozen=True)
class Shrink(ForTrainer[None]):
    """Give back the memory of all snapshots but this one."""

    snapshot: Point | None


@dataclass(frozen=True)
class TimeCalls(ForTrainer[None]):
    is_wanted: bool


@dataclass(frozen=True)
class TimeOut(ForTrainer[None]):
    """The script is told that a communicator has timed out."""

    slot: int


@dataclass(frozen=True)
class Blame(ForTrainer[None]):
    """The script is given this CUDA error."""

    error: int


@dataclass(frozen=True)
class Rename(ForTrainer[None]):
    rank: int
    is_named: bool
    world_size: int | None


@dataclass(frozen=True)
class Remove(ForTrainer[None]):
    """It has exited, and nobody needs its log."""


@dataclass(frozen=True)
class Calls:
    fields: Mapping[str, Any]


@dataclass(frozen=True)
class ReadLog(ForTrainer[Calls]):
    starts: tuple[tuple[int, int], ...]
    """The position and step of each of its points."""
    whole: bool


@dataclass(frozen=True)
class KeepCalls(ForTrainer[None]):
    """The log goes with its trainer, and its last step is the best account of what went wrong."""

    starts: tuple[tuple[int, int], ...]


# For its proxy and its GPU.


@dataclass(frozen=True)
class KillProxy(ForTrainer[None]):
    pass


@dataclass(frozen=True)
class Preload(ForTrainer[None]):
    """Until the replay begins, its proxies put these deposited blocks on the device before they report."""

    deposit: Point


class Change(NamedTuple):
    old: int
    new: int
    reason: str
    """What is wrong with the old GPU."""
    is_shared: bool = False


@dataclass(frozen=True)
class Replaced:
    changes: tuple[Change, ...] = ()
    homeless: str = ""
    """Why it has no GPU, and so no proxy."""


@dataclass(frozen=True)
class Replace(ForTrainer[Replaced]):
    """Its killed proxy gets a successor, on a GPU that works."""

    is_strike: bool
    """The GPU is to blame."""
    sharing: int | None = None
    """With no spare it may share a GPU that has this many bytes free."""
    elsewhere: int | None = None
    """It is to try a free GPU that has this many bytes, though its own is not retired."""


@dataclass(frozen=True)
class Target:
    gpu: int


@dataclass(frozen=True)
class FindGpu(ForTrainer[Target]):
    """A free one to move to."""

    wanted: int | None
    needed_bytes: int


@dataclass(frozen=True)
class TakeGpu(ForTrainer[None]):
    """For its next proxy."""

    gpu: int


@dataclass(frozen=True)
class RetireGpu(Order[None]):
    gpu: int
    reason: str


# The steps of a checkpoint, in their order. Every node finishes one before any begins the next.


@dataclass(frozen=True)
class Prepared:
    number: int
    """The lowest that it has not used."""


@dataclass(frozen=True)
class Prepare(Order[Prepared]):
    pass


@dataclass(frozen=True)
class Open(Order[None]):
    number: int | None
    is_move: bool = False
    """It is only to be handed to another node."""


@dataclass(frozen=True)
class Pause(Order[None]):
    """Stop every proxy, and report nothing."""


class Share(NamedTuple):
    """A chunk of a rank's weights, in the pool of a trainer on the same node."""

    block: Block
    checksum: int
    holder: int
    place: int


@dataclass(frozen=True)
class PersistedRankState:
    """What the referee knows of a rank, and must not forget."""

    holdings: Holdings
    barred: str = ""
    unreplayable: str = ""
    no_snapshot: str = ""
    validated: str = "not yet"
    next_validation: int = 1
    checkpoint_step: int = 0


@dataclass(frozen=True)
class Capture(Order[None]):
    """Note the state and freeze the processes. Ranks in `weights` are saved at their just-in-time point."""

    standings: Mapping[int, PersistedRankState]
    weights: Mapping[int, tuple[Share, ...]]
    step: int


@dataclass(frozen=True)
class StandStill(Order[None]):
    """In place of a Capture, while another node moves."""


@dataclass(frozen=True)
class Look(Order[Survey]):
    pass


@dataclass(frozen=True)
class Dump(Order[None]):
    pass


@dataclass(frozen=True)
class Thaw(Order[None]):
    pass


@dataclass(frozen=True)
class Written:
    path: Path
    number: int
    bytes: int


@dataclass(frozen=True)
class Write(Order[Written]):
    reason: str
    part: Part | None


@dataclass(frozen=True)
class Expire(Order[None]):
    """Older checkpoints, now that every node has written its part."""

    spared: frozenset[int]
    """The numbers of those that some node lacks. They do not count among the kept."""


@dataclass(frozen=True)
class Kill(Order[None]):
    """The frozen processes."""


@dataclass(frozen=True)
class Close(Order[None]):
    """Ends a checkpoint or a restore at any step."""


# The steps of a restore.


@dataclass(frozen=True)
class Abandon(Order[None]):
    """Kill the command and all its processes."""


@dataclass(frozen=True)
class Clear(Order[None]):
    """Forget the trainers, and wait until their pids and GPUs are free."""


@dataclass(frozen=True)
class Chosen:
    path: Path
    number: int
    step: int
    part: Part | None
    passed_over: Mapping[Path, str]
    is_copy: bool = False
    """It came from another node's memory."""


@dataclass(frozen=True)
class Choose(Order[Chosen]):
    """The newest whole checkpoint."""

    at_most: int | None = None
    is_move: bool = False


@dataclass(frozen=True)
class Load(Order[None]):
    """Make the processes of the chosen checkpoint. They do not run yet."""

    routes: Mapping[Route, Route] = field(default_factory=dict)
    is_move: bool = False
    """The trainers keep their numbers."""


@dataclass(frozen=True)
class Redirect(Order[None]):
    """Where other nodes' listeners are now, and the connections of a node that stands still."""

    listeners: Mapping[Endpoint, str]
    routes: Mapping[Route, Route] = field(default_factory=dict)


@dataclass(frozen=True)
class Started:
    numbers: tuple[int, ...]


@dataclass(frozen=True)
class Run(Order[Started]):
    pass


# What a node reports of a trainer, besides its proxy's messages.


@dataclass(frozen=True)
class Ended:
    wait_status: int | None
    was_told: bool
    """The command has been given a signal to end."""


@dataclass(frozen=True)
class Warned:
    """Its GPU may be about to fail."""

    gpu: int
    detail: str


@dataclass(frozen=True)
class GpuAvailable:
    """It shares a GPU, and one is free again."""
