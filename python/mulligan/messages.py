"""What the agent and its proxies say to each other, over a socket pair that nobody else has."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mulligan.faults import Fault
from mulligan.points import Block, Count, Point, Seal
from mulligan.pool import NO_FILE, Pool

HEADER_BYTES = 4


def encode(message: object) -> bytes:
    body = pickle.dumps(message)
    return len(body).to_bytes(HEADER_BYTES, "little") + body


def body_bytes(header: bytes) -> int:
    return int.from_bytes(header, "little")


decode = pickle.loads


# From the agent.


@dataclass(frozen=True)
class Load:
    """The first message. The proxy may then stand by for long, with no GPU and no trainer."""

    libraries: Mapping[str, str]


@dataclass(frozen=True)
class Start:
    """The files come apart from it, in the order of `files`, and have other numbers in the proxy."""

    environment: Mapping[str, str]
    channel: int
    log: int
    catalog: int
    pinned: int
    private_stores: tuple[int, int]
    pool: Pool
    board: int
    replacement: bool
    """Wait for a Freeze, in place of starting at the beginning of the log."""
    choices: Mapping[bytes, bytes]
    """The algorithms that this rank was given. A rewound trainer has forgotten some, and asks again."""

    @property
    def files(self) -> list[int]:
        shared = self.channel, self.log, self.catalog, self.pinned
        return [*shared, *self.private_stores, self.board, *self.pool.files]

    def with_files(self, files: Sequence[int]) -> "Start":
        channel, log, catalog, pinned, first, second, board, memory, *disk = files
        stores = (first, second), Pool(memory, disk[0] if disk else NO_FILE), board
        return Start(self.environment, channel, log, catalog, pinned, *stores, self.replacement, self.choices)


@dataclass(frozen=True)
class Arm:
    faults: Mapping[int, Fault]
    turn: int
    """Faults for later steps than this wait, so that a rank that runs ahead does not merge two faults."""


@dataclass(frozen=True)
class FindCut:
    """Arrive at the next place where a snapshot can be taken, with or without an optimizer step."""

    wanted: bool
    anywhere: bool = False
    """Also wherever the log has come to rest."""


@dataclass(frozen=True)
class GiveUp:
    """Stop draining for the gate: other ranks may be waiting for what comes after it."""


@dataclass(frozen=True)
class Snapshot:
    """An order to take one."""

    kept: tuple[Point, ...]
    """Earlier ones, whose chunks it may share and must not overwrite."""
    memory: int = 0
    """How much of the pool may be in host memory."""
    behind: bool = False
    """Copy the weights and the optimizer's state while the next step runs."""
    lean: bool = False
    """Leave out what the log shows to be freed unread."""
    hold: bool = False
    """Afterwards, wait for a Proceed."""


@dataclass(frozen=True)
class Proceed:
    pass


@dataclass(frozen=True)
class Turn:
    """Once all the places on the board show its number, every rank has arrived, and its update may begin."""

    number: int
    place: int
    places: tuple[int, ...]


@dataclass(frozen=True)
class Verdict:
    opened: bool = False
    """Every rank has arrived, and the points that they brought replace their old ones."""
    snapshot: Snapshot | None = None
    rehearse_from: tuple[Point, Point] | None = None
    """Validate the step just finished: the just-in-time point that began it, and the snapshot taken there."""
    just_in_time: bool = True
    """Whether to bring a point to the next gate."""
    next_turn: Turn | None = None
    needs_seal: bool = False
    """A replica has the weights, but could not stand in for this rank's seal."""


@dataclass(frozen=True)
class RehearseAgain:
    control: bool | None
    """Whether to restore everything, to tell nondeterminism from error. None: the rehearsal is over."""


@dataclass(frozen=True)
class Joined:
    name: str
    rank: int
    size: int
    unique_id: bytes


@dataclass(frozen=True)
class Freeze:
    """The channel is already frozen, on every rank: abort, drain and report."""

    epoch: int
    replicated: tuple[Block, ...]
    devices: frozenset[int]
    preload: Point | None = None
    """Replicated blocks that a checkpoint has brought, to put on the device first."""


@dataclass(frozen=True)
class Deposit:
    """In place of a Restore, when the job is to be suspended: copy these blocks to the pool."""

    blocks: tuple[Block, ...]
    order: Snapshot


@dataclass(frozen=True)
class Transfer:
    """Replicated blocks, by index, between a donor (rank 0 of the communicator) and a receiver."""

    name: str
    sending: bool
    items: tuple[int, ...]


@dataclass(frozen=True)
class Restore:
    point: Point
    from_snapshot: bool
    sums: tuple[int, ...]
    transfers: tuple[Transfer, ...]
    communicators: frozenset[str]
    """Those that no member has ended."""
    kept_store: int
    """The private store that must not be overwritten."""


@dataclass(frozen=True)
class Replay:
    pass


@dataclass(frozen=True)
class Release:
    """Every rank has confirmed its old answers: the recovery is over."""


# From a proxy, each sent with the epoch that it is in.


@dataclass(frozen=True)
class Struck:
    fault: int
    step: int


@dataclass(frozen=True)
class Chose:
    question: bytes
    answer: bytes


@dataclass(frozen=True)
class Failed:
    kind: str
    """A kind of fault, or address (the arena was not to be had), or unproven (this source is not exact)."""
    detail: str
    script_error: int = 0
    """The CUDA error, if a bug in the script could have caused it."""


@dataclass(frozen=True)
class Stop:
    reason: str


@dataclass(frozen=True)
class Unreplayable:
    reason: str


@dataclass(frozen=True)
class Join:
    """Answered once all `size` members have joined. A split is answered with the new communicator."""

    name: str
    rank: int
    size: int
    unique_id: bytes = b""
    split: tuple[int, int] | None = None
    slot: int | None = None
    """Its number in the channel, if it is the script's."""


@dataclass(frozen=True)
class Arrival:
    """The device is idle at this position, and stays so until the verdict."""

    counts: Mapping[str, Count]
    step: int
    live_bytes: int
    at_update: bool
    point: Point | None = None
    inputs: int | None = None
    """A digest of all that the update will read, if it is being held and could be skipped."""
    seal: Seal | None = None
    """If the update could not be held, and has run."""
    reason: str = ""
    """Why there is no point, or why the update could not be held."""


@dataclass(frozen=True)
class Approach:
    """The bulk of an arrival, sent while the device is still working. It counts once Arrived follows."""

    arrival: Arrival


@dataclass(frozen=True)
class Arrived:
    saved_sums: tuple[int, ...]
    inputs: int | None


@dataclass(frozen=True)
class Sealed:
    """A skippable Seal of the point that the rank arrived with."""

    position: int
    sums: tuple[int, ...]


@dataclass(frozen=True)
class Saved:
    snapshot: Point | None
    seconds: float
    """For which it held up the device."""
    copied_bytes: int = 0
    copy_seconds: float = 0.0
    obstacle: str = ""
    """Why there is none, unless the next try will do better."""


@dataclass(frozen=True)
class Deposited:
    saved: Point


@dataclass(frozen=True)
class Rehearsed:
    same_bits: bool
    same_answers: bool


@dataclass(frozen=True)
class Report:
    sums: tuple[int | None, ...]
    """Of the replicated blocks as they are now. None for one that is not mapped."""


@dataclass(frozen=True)
class Restored:
    phases: Mapping[str, float]


@dataclass(frozen=True)
class CaughtUp:
    drifts: int
