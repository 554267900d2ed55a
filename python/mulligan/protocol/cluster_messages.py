"""What agents and the coordinator say to each other, besides orders and the proxies' messages."""

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from mulligan.errors import CriuError, Damaged, MulliganError, Unavailable
from mulligan.job.faults import Fault
from mulligan.job.settings import DEFAULT_LOG_BUDGET, Cluster
from mulligan.protocol import messages, orders
from mulligan.protocol.lease_buffer import LeaseBuffer, Tally
from mulligan.protocol.orders import Order, PersistedRankState
from mulligan.protocol.points import Count, Point, Seal
from mulligan.protocol.routes import Survey
from mulligan.protocol.wire import Codec, Packed

VERSION = 2
"""All nodes of a job must have the same."""
PURPOSE = "nodes"
REFUSED = 3
"""The coordinator's exit status when it cannot start. It has written the reason to its standard output."""
_HEARTBEATS_PER_SECOND = 200  # that the coordinator hears from all nodes together
_BEATS_PER_TIMEOUT = 6


def beat_seconds(cluster: Cluster) -> float:
    """Between the coordinator's signs of life."""
    return cluster.timeout / _BEATS_PER_TIMEOUT


def heartbeat_seconds(cluster: Cluster) -> float:
    """Between an agent's reports, when it has no news."""
    return min(max(0.05, cluster.nodes / _HEARTBEATS_PER_SECOND), beat_seconds(cluster))


class Address(NamedTuple):
    host: str
    """Empty for the coordinator's, which each node knows by its own flag."""
    port: int


# From an agent.


class Comm(NamedTuple):
    tally: Count
    timeout_ms: int
    error: int


@dataclass(slots=True)
class RankStats:
    """A copy of what the referee reads in a trainer's channel, under the same names."""

    epoch: int = 0
    step: int = 0
    steps_logged: int = 0
    iteration: int = 0
    iterations_logged: int = 0
    calls: int = 0
    round_trips: int = 0
    head: int = 0
    tail: int = 0
    log_limit: int = DEFAULT_LOG_BUDGET
    dispatched: int = 0
    needed: int = 0
    finished: int = 0
    step_start: int = 0
    previous_step_start: int = 0
    last_binding: int = 0
    mask_lines: int = 0
    progress: int = 0
    activity: int = 0
    setup: int = 0
    draining: int = 0
    starved: int = 0
    asked: int = 0
    served: int = 0
    script_error: int = 0
    devices_used: int = 0
    first_device: int = 0
    # The rest is not copied field by field.
    proxy_pid: int = 0
    gpus: tuple[int, ...] = ()
    comms: dict[int, Comm] = field(default_factory=dict)
    done: dict[int, int] = field(default_factory=dict)
    """Only of streams on which there has been a Doubt."""
    is_nan_saved: bool = False
    timings: tuple[tuple[int, float], ...] = ()
    collectives: Mapping[str, Mapping[int, str]] | None = None
    """While it seems to be stalled."""


COPIED = tuple(itertools.takewhile("proxy_pid".__ne__, (each.name for each in dataclasses.fields(RankStats))))


@dataclass(frozen=True)
class Attached:
    number: int
    pid: int
    log_bytes: int
    rank: int
    is_named: bool
    world_size: int | None
    communicators: Mapping[int, messages.Join]
    stats: RankStats
    standing: PersistedRankState
    # For a coordinator that has been started again.
    offered: Point | None = None
    """Its last snapshot, which may not have been committed."""
    lease: int = 0
    ended: orders.Ended | None = None


@dataclass(frozen=True)
class CommandState:
    """Of the node's command."""

    is_running: bool = False
    exit_code: int | None = None
    was_told: bool = False
    """It has been given a signal to end."""

    @property
    def has_begun(self) -> bool:
        return self.is_running or self.exit_code is not None


@dataclass(frozen=True)
class Hello:
    """The first message of every session."""

    version: int
    identity: str
    """New for each agent, and whenever one has given up its seat for want of a coordinator."""
    run: str
    """Names this start of node 0. Other nodes have none until they are seated."""
    cluster: Cluster
    port: int
    addresses: tuple[str, ...]
    uuids: tuple[str, ...]
    gpus: int
    """How many the command may use."""
    snapshot_memory: int
    snapshot_disk: int
    faults: tuple[Fault, ...] = ()
    entries: int = 0
    """How many of the coordinator's its journal has."""
    command_state: CommandState = CommandState()
    is_torn: bool = False
    """Its processes have been killed, and not restored."""
    trainers: tuple[Attached, ...] = ()
    copies: Mapping[int, int] = field(default_factory=dict)
    """For each seat of which it has a checkpoint in memory, that one's number."""


@dataclass(frozen=True)
class Heartbeat:
    stats_by_trainer: Mapping[int, RankStats]
    news: tuple[tuple[int, int, Packed], ...] = ()
    """Each with the trainer's number and the epoch."""
    command_state: CommandState | None = None
    """If it has changed."""
    progress: float | None = None


@dataclass(frozen=True)
class Note:
    event: str
    fields: Mapping[str, Any]


@dataclass(frozen=True)
class StopJob:
    """The job must end."""

    reason: str


@dataclass(frozen=True)
class NoCriu:
    reason: str


@dataclass(frozen=True)
class WantRecall:
    lease: int


@dataclass(frozen=True)
class LeaseReport:
    """The answer to a Recall. All earlier orders have been carried out."""

    round: int
    turn: int = 0
    """How many gates it has opened under the lease."""
    age: float = 0.0
    """Seconds since the last."""
    buffers: Mapping[int, LeaseBuffer] = field(default_factory=dict)


@dataclass(frozen=True)
class Call:
    """An operator's request, made on this node."""

    method: str
    arguments: Mapping[str, Any]


@dataclass(frozen=True)
class Result:
    fields: Mapping[str, Any]


_ERRORS = {kind.__name__: kind for kind in (orders.Exited, Unavailable, CriuError, Damaged)}


@dataclass(frozen=True)
class Problem:
    """A refusal whose kind matters to the coordinator."""

    kind: str
    text: str

    @staticmethod
    def of(error: MulliganError) -> "Problem":
        return Problem(
            next((name for name, kind in _ERRORS.items() if isinstance(error, kind)), ""), str(error)
        )

    def error(self) -> MulliganError:
        return _ERRORS.get(self.kind, MulliganError)(self.text)


# From the coordinator.


@dataclass(frozen=True)
class Assigned:
    job: str
    run: str
    checkpoint_dir: Path
    seat: int | None
    """None for a spare."""
    first_number: int = 0
    """For its trainers."""
    starts: bool = False
    """It is to start its command."""


@dataclass(frozen=True)
class Send:
    number: int
    message: Packed


@dataclass(frozen=True)
class Held:
    """Kept by the agent for the coordinator's successor."""

    number: int
    standing: PersistedRankState


@dataclass(frozen=True)
class Lease:
    """The agents open the gate for these trainers among themselves, for as long as nothing is odd."""

    number: int
    replies: Mapping[int, messages.GateReply]
    twins: Mapping[int, tuple[int, int]]
    """For a trainer that has any: a name for its class of twins, and how many are in it."""
    until_step: int | None
    parent: Address | None
    children: int


@dataclass(frozen=True)
class Recall:
    round: int


@dataclass(frozen=True)
class Keepalive:
    entries: tuple[str, ...] = ()
    """For the node's journal."""
    relay: Address | None = None
    """The agent through which to reach the coordinator, for as long as that works."""


@dataclass(frozen=True)
class WantHeartbeat:
    pass


@dataclass(frozen=True)
class Ship(Order[None]):
    """Copy a seat's part of a checkpoint into another node's memory."""

    seat: int
    number: int
    to: Address
    is_urgent: bool
    is_move: bool = False


@dataclass(frozen=True)
class Dismissed:
    summary: Mapping[str, Any]
    reason: str = ""
    status: int = 0
    """For a node whose command has not exited."""


# Between agents.


@dataclass(frozen=True)
class Summary:
    """All trainers of this node and of those below it have arrived."""

    lease: int
    turn: int
    step: int
    tallies: Mapping[str, Tally]
    """Of the communicators and twins that have members elsewhere."""


@dataclass(frozen=True)
class Opened:
    lease: int
    turn: int


@dataclass(frozen=True)
class Offer:
    """The first message of a copy. Its chunks follow, in the order of the files."""

    seat: int
    number: int
    is_move: bool
    is_urgent: bool
    files: tuple[tuple[str, int], ...]

    @property
    def size(self) -> int:
        return sum(size for _, size in self.files)


@dataclass(frozen=True)
class Chunk:
    data: bytes


def _records(module: ModuleType) -> list[type]:
    found = (each for each in vars(module).values() if isinstance(each, type))
    return [each for each in found if dataclasses.is_dataclass(each) and each.__module__ == module.__name__]


_LOCAL = messages.Load, messages.Start
_OURS = [each for each in list(globals().values()) if isinstance(each, type) and each.__module__ == __name__]
CODEC = Codec(
    kind
    for kind in (*_records(messages), *_records(orders), *_OURS, Seal, Survey)
    if dataclasses.is_dataclass(kind) and kind not in _LOCAL
)
