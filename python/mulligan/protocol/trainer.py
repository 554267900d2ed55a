"""A trainer and its node as the referee sees them, whether they are in this process or on another host."""

import abc
import math
import time
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from mulligan._native import lib
from mulligan.protocol import messages
from mulligan.protocol.orders import Answer, Order, PersistedRankState
from mulligan.protocol.points import Count, Holdings, Point

_MODELS_VALIDATED = 16  # at once, and after that only each time that their number has doubled


_UPDATES_REMEMBERED = 4096


class Host(Protocol):
    """A node's agent. It carries out orders in the order in which they are given."""

    name: str
    """Empty in a job of one node."""
    uuids: Sequence[str]
    snapshot_memory: int
    snapshot_disk: int
    lag: float
    """How many seconds old the figures of its trainers may be."""

    @property
    def is_running(self) -> bool:
        """Whether the job's command is."""

    @property
    def trainer_count(self) -> int: ...

    @property
    def progress(self) -> float | None:
        """Of the checkpoint that it is writing."""

    def order(self, order: Order[None]) -> None: ...

    def ask(self, order: Order[Answer]) -> Awaitable[Answer]: ...


@dataclass
class Protection:
    """What the referee has learnt about a rank, and plans for it."""

    reason: str = "no optimizer step has run yet"
    """Why the last gate made no point, or could not hold the update."""
    barred: str = ""
    """Why just-in-time points are not to be trusted for this job."""
    unreplayable: str = ""
    no_snapshot: str = ""
    validated: str = "not yet"
    exact_on: tuple[str, tuple[int, ...]] | None = None
    """The placement in which validation has shown its replays to be exact."""
    agreements: int = 0
    """Replays that have given the bits of the first run."""
    next_validation: int = 1
    models: int = 1
    """How many the script has begun to train."""
    is_validating: bool = False
    live_bytes: int = 0
    snapshot_seconds: float = 0.0
    """For which the last snapshot held up the device."""
    copied_bytes: int = 0
    copy_seconds: float = 0.0
    warned_at: float = -math.inf
    step_seconds: float = 0.0
    """Of the last whole iteration."""
    running_seconds: float = 0.0
    """Of this one, up to its latest update."""
    iterations: dict[int, int] = field(default_factory=dict)
    """Of its latest updates, and of the next as far as is known."""
    checkpoint_step: int = 0
    snapshot_point: Point | None = None
    """The just-in-time point that was made with a snapshot. Later updates of the iteration replace it."""
    snapshot_time: float = field(default_factory=time.monotonic)
    update_time: float = field(default_factory=time.monotonic)
    next_cut: float = 0.0
    cut: messages.FindCut = field(default_factory=lambda: messages.FindCut(False))
    missed_snapshot: bool = False
    """One was due at an update that the ranks did not take together, so it needs a cut."""
    stuck_at: tuple[int, ...] = ()
    stuck_since: float = 0.0
    joint_step: int = 0
    """The step that followed the last update that all ranks took together."""
    slowness: float | None = None
    """How many times as long as its peers' its GPU takes, while it is a straggler."""
    timeouts: int = 0
    """Gates in a row at which the other ranks did not show up."""

    def begin_model(self, step: int) -> None:
        """What a validation showed of the last does not hold for this one, whose first update that was."""
        self.validated, self.exact_on, self.agreements = "not yet", None, 0
        self.models += 1
        if self.models <= _MODELS_VALIDATED or self.models.bit_count() == 1:
            self.next_validation = min(self.next_validation, step + 2)

    def note_update(self, arrival: messages.Arrival, now: float) -> None:
        iteration, has_ended = arrival.iteration, arrival.iteration.ending != "pending"
        self.running_seconds = now - self.update_time + (0 if iteration.is_first else self.running_seconds)
        self.update_time, self.reason = now, arrival.reason
        if has_ended:
            self.step_seconds = self.running_seconds
        self.iterations[arrival.step - 1] = iteration.number - has_ended
        self.iterations[arrival.step] = iteration.number
        while len(self.iterations) > _UPDATES_REMEMBERED:
            del self.iterations[next(iter(self.iterations))]

    def standing(self, holdings: Holdings) -> PersistedRankState:
        return PersistedRankState(
            holdings,
            self.barred,
            self.unreplayable,
            self.no_snapshot,
            self.validated,
            self.next_validation,
            self.checkpoint_step,
        )

    def take_over(self, standing: PersistedRankState) -> None:
        self.barred, self.unreplayable = standing.barred, standing.unreplayable
        self.no_snapshot, self.checkpoint_step = standing.no_snapshot, standing.checkpoint_step
        self.validated, self.next_validation = standing.validated, standing.next_validation


class Trainer(abc.ABC):
    shared: Any
    """The fields of its channel, or a recent copy. The referee changes them only by orders."""

    def __init__(self, number: int, host: Host, pid: int, gpus: Sequence[int], log_bytes: int) -> None:
        self.number, self.host, self.pid, self.log_bytes = number, host, pid, log_bytes
        self.gpus = list(gpus)
        """Its node's index of each of its devices."""
        self.rank = -1
        self.world_size: int | None = None
        self.local_size: int | None = None
        """How many ranks its launcher has started on its node."""
        self.is_named = False
        """Whether the rank is its launcher's or a communicator's, and not just a free number."""
        self.is_the_command = False
        self.alive = True
        self.wait_status: int | None = None
        """How it ended, if that is known."""
        self.proxy_pid = 0
        self.communicators: dict[int, messages.Join] = {}
        self.protection = Protection()

    @property
    def gpus_in_use(self) -> list[int]:
        return [self.gpus[device] for device in sorted(self.devices_in_use)]

    @property
    def devices_in_use(self) -> frozenset[int]:
        mask = self.shared.devices_used or 1 << self.shared.first_device
        return frozenset(device for device in range(mask.bit_length()) if mask >> device & 1)

    @property
    def placement(self) -> tuple[str, tuple[int, ...]]:
        return self.host.name, tuple(self.gpus)

    @property
    def is_the_whole_job(self) -> bool:
        """It has no launcher, and has begun to train with no peers."""
        return self.is_the_command and not self.is_named and self.shared.steps_logged > 0

    def iteration_of(self, update: int) -> int:
        """The step that users know it by. If its arrival went unheard, iterations are taken to be alike."""
        known = self.protection.iterations
        latest, iteration = next(reversed(known.items()), (0, 0))
        return known.get(update, update * (iteration + 1) // (latest + 1))

    def name_gpu(self, gpu: int) -> str:
        return f"GPU {gpu} of {self.host.name}" if self.host.name else f"GPU {gpu}"

    def unheard(self) -> Iterable[tuple[int, object]]:
        """Messages that its proxy has sent and may have acted on, each with its epoch."""
        return ()

    @abc.abstractmethod
    def send(self, message: object) -> None:
        """To its proxy."""

    @abc.abstractmethod
    def counts(self) -> Mapping[str, Count]:
        """As dispatched so far."""

    @abc.abstractmethod
    def latest_collectives(self, starts: Iterable[int]) -> Mapping[str, Mapping[int, str]]:
        """By communicator and by their number on it. `starts` are positions at which records begin."""

    @abc.abstractmethod
    def take_timings(self) -> Iterable[tuple[int, float]]:
        """Each call's key and milliseconds, since this was last asked."""

    @abc.abstractmethod
    def has_saved(self, point: Point, doubt: messages.NanHeld) -> bool:
        """Whether device memory held the doubted value at the point that it was last restored to."""


def is_exact(group: Iterable[Trainer]) -> bool:
    """Whether a replay must give the bits of the first run."""
    return all(member.protection.exact_on == member.placement for member in group)


def owes_progress(trainer: Trainer) -> bool:
    shared = trainer.shared
    unread = shared.dispatched < shared.tail or shared.served < shared.asked
    return not shared.script_error and (
        shared.activity == lib.MG_BUSY or (shared.activity == lib.MG_IDLE and unread)
    )
