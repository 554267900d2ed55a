"""What the model is made of: a job's bounds, one rank, and the whole world.

Memory is symbolic. Weights or a store hold n if they are what the fault-free job has after n steps, and
GARBAGE otherwise. A checksum is the value itself, so checksums never collide.

Epochs are relative, so that histories of different lengths meet in one state: a rank is `frozen` while its
channel's epoch is ahead of its proxy's, and all that it has sent or sends meanwhile is of an old epoch. Only
a cluster, where messages are long on their way, also counts them.
"""

from dataclasses import dataclass
from typing import NamedTuple

from mulligan.agent.cluster.tree_barrier import TreeBarrier
from mulligan.coordinator.cluster.recall import Recalls
from mulligan.protocol.gate import BoardRounds, GateState

GARBAGE = -1
NO_STORE = -1

# Where a proxy is.
READY = "ready"  # before a step's forward pass, or at the end of the log
REDUCING = "reducing"  # the all-reduce is on the device, and the loss is read back behind it
SECURING = "securing"  # copying private memory to a store
WAITING = "waiting"  # for the gate's reply
PASSED = "passed"  # still waiting for that, but it has seen all on the board, and its update is on the device
UPDATING = "updating"
SAVING = "saving"  # copying a snapshot to a store
STOPPED = "stopped"  # after an error, or newly started: only an Abort moves it
REPORTED = "reported"
RESTORING = "restoring"
RESTORED = "restored"
DEAD = "dead"

# Where the coordinator is.
RUNNING = "running"
FREEZING = "freezing"
AWAITING_REPORTS = "awaiting reports"
AWAITING_RESTORES = "awaiting restores"
AWAITING_REPLAYS = "awaiting replays"


class Violation(Exception):
    """An invariant does not hold."""


@dataclass(frozen=True)
class Job:
    ranks: int = 3
    steps: int = 2
    faults: int = 2
    give_ups: int = 1
    snapshots: tuple[bool, ...] = (False, True)
    """What the coordinator may decide at a gate about taking one."""
    held: bool = True
    """Whether the proxy holds the update at the gate. If not, it is queued behind the all-reduce."""
    skippable: bool = True
    """Whether the update leaves private memory alone."""
    just_in_time: bool = True
    promises_one_step: bool = True
    """Whether to demand a just-in-time plan. Every job must be safe, but only a tidy one must be fast."""
    freeze_first: bool = True
    """Whether all ranks are frozen before any aborts."""
    refill_errors_are_seen: bool = True
    """Whether a refill that breaks is reported as a network error, and not as a wrong checksum.

    An assumption about `_transfer` in `proxy/recovery.py`. Safety holds without it, but not the one step."""
    board: bool = False
    """Whether the ranks share a board, and a freeze hears their last messages."""
    cluster: bool = False
    """Whether each rank is on a node of its own, and the coordinator grants a lease whenever it may."""
    recalls: int = 0
    """Of a lease, at any time and with no fault, as for a checkpoint."""
    until_step: int | None = None
    """At which a lease runs out."""
    # The real code, for a test to break.
    gate: type[GateState] = GateState
    board_rounds: type[BoardRounds] = BoardRounds
    tree_barrier: type[TreeBarrier] = TreeBarrier
    recall: type[Recalls] = Recalls


class Message(NamedTuple):
    """From a proxy, named as in `mulligan.protocol.messages`."""

    kind: str
    step: int = 0
    store: int = NO_STORE
    value: int = GARBAGE
    epoch: int = 0


class GateReply(NamedTuple):
    opened: bool
    snapshot_store: int
    next_round: int = 0
    """Of the board, or 0 for none."""


class Node(NamedTuple):
    """A rank's agent in a cluster, and what is on its links, oldest first. The numbers are `Values`."""

    barrier: int
    epoch: int = 0
    """Of the rank's channel."""
    to_coordinator: tuple[Message | int, ...] = ()
    from_coordinator: tuple[Message | GateReply | int, ...] = ()
    to_parent: tuple[int, ...] = ()
    from_parent: tuple[int, ...] = ()


class Leasing(NamedTuple):
    """The coordinator of a cluster."""

    recall: int
    lease: int = 0
    epoch: int = 0


class Order(NamedTuple):
    """A Restore, with the weights that the rank's source holds."""

    step: int
    weights: int
    overwrites: bool
    from_peer: bool
    kept_store: int


class Rank(NamedTuple):
    """All that has to do with one rank. Nothing here names another, so ranks can be sorted."""

    # The proxy and its device.
    at: str = READY
    step: int = 0
    weights: int = 0
    kept_store: int = 0
    reduced: int = 0
    """It has given its share to the all-reduces of the steps before this, on the present communicator."""
    replaying: bool = False
    caught_up: bool = False
    next_round: int = 0
    """Of the board. While it waits at a gate, that gate's."""
    epoch: int = 0
    # Shared memory and files, which outlive the proxy.
    frozen: bool = False
    delivered: int = 0
    met: int = 0
    """A replay does not stop at the gates of the steps before this."""
    posted: int = 0
    """The round that its place on the board shows."""
    private_stores: tuple[int, ...] = (GARBAGE, GARBAGE)
    snapshot_stores: tuple[int, ...] = (GARBAGE, GARBAGE)
    # In flight.
    outbox: tuple[Message, ...] = ()
    reply: tuple[()] | GateReply = ()
    order: tuple[()] | Order = ()
    told_to_abort: bool = False
    node: tuple[()] | Node = ()
    # The coordinator's.
    page: int = 0
    """What `GateState` has on this rank: see `Ledger`."""
    to_freeze: bool = False
    is_still_heard: bool = False
    """Though it may be frozen, what it sends still reaches the coordinator."""
    restarted: bool = False


class World(NamedTuple):
    ranks: tuple[Rank, ...]
    faults: int
    give_ups: int
    phase: str = RUNNING
    guarded: bool = False
    """A gate has opened, and none was given up since."""
    barred: bool = False
    recalls: int = 0
    leasing: tuple[()] | Leasing = ()

    def with_rank(self, number: int, rank: Rank) -> "World":
        return World((*self.ranks[:number], rank, *self.ranks[number + 1 :]), *self[1:])
