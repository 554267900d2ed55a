"""What the model is made of: a job's bounds, one rank, and the whole world.

Memory is symbolic. Weights or a store hold n if they are what the fault-free job has after n steps, and
GARBAGE otherwise. A checksum is the value itself, so checksums never collide.

Epochs are relative, so that histories of different lengths meet in one state: a rank is `frozen` while its
channel's epoch is ahead of its proxy's, and all that it has sent or sends meanwhile is of an old epoch.
"""

from dataclasses import dataclass
from typing import NamedTuple

from mulligan.protocol.gate import Gates

GARBAGE = -1
NO_STORE = -1

# Where a proxy is.
READY = "ready"  # before a step's forward pass, or at the end of the log
REDUCING = "reducing"  # the all-reduce is on the device, and the loss is read back behind it
SECURING = "securing"  # copying private memory to a store
WAITING = "waiting"  # for the verdict
UPDATING = "updating"
SAVING = "saving"  # copying a snapshot to a store
STOPPED = "stopped"  # after an error, or newly started: only a Freeze moves it
REPORTED = "reported"
RESTORING = "restoring"
RESTORED = "restored"
DEAD = "dead"

# Where the agent is.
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
    """What a meeting may decide about taking one."""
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
    gates: type[Gates] = Gates


class Message(NamedTuple):
    """From a proxy, named as in `mulligan.protocol.messages`."""

    kind: str
    step: int = 0
    store: int = NO_STORE
    value: int = GARBAGE


class GateReply(NamedTuple):
    opened: bool
    snapshot_store: int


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
    # Shared memory and files, which outlive the proxy.
    frozen: bool = False
    delivered: int = 0
    met: int = 0
    """A replay does not stop at the gates of the steps before this."""
    private_stores: tuple[int, ...] = (GARBAGE, GARBAGE)
    snapshot_stores: tuple[int, ...] = (GARBAGE, GARBAGE)
    # In flight.
    outbox: tuple[Message, ...] = ()
    reply: tuple[()] | GateReply = ()
    order: tuple[()] | Order = ()
    told_to_abort: bool = False
    # The agent's.
    page: int = 0
    """What `Gates` has on this rank: see `Ledger`."""
    to_freeze: bool = False
    restarted: bool = False


class World(NamedTuple):
    ranks: tuple[Rank, ...]
    faults: int
    give_ups: int
    phase: str = RUNNING
    guarded: bool = False
    """A gate has opened, and none was given up since."""
    barred: bool = False

    def with_rank(self, number: int, rank: Rank) -> "World":
        return World((*self.ranks[:number], rank, *self.ranks[number + 1 :]), *self[1:])
