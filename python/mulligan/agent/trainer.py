"""What the agent holds for one trainer. All of it is in unnamed files, so no exit can leave any behind."""

import ctypes
import math
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mulligan import messages
from mulligan._native import lib
from mulligan.agent.lifeline import Lifeline
from mulligan.agent.proxy_process import ProxyProcess
from mulligan.channel import ARENA_BYTES, CHANNEL_BYTES, Channel, read_count
from mulligan.points import Count, Point
from mulligan.pool import NO_FILE, Pool, one_after_another

_RANK_VARIABLES = (("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"))
_MADV_REMOVE = 9
_madvise = ctypes.CDLL(None).madvise


@dataclass(frozen=True)
class Attach:
    """What the shim says when it first needs a device."""

    pid: int
    arena: int
    device: int
    gpus: Sequence[int]
    environment: Mapping[str, str]


class SharedFiles(NamedTuple):
    """What a trainer shares with its proxy, in the order in which the shim takes them."""

    channel: int
    log: int
    catalog: int
    pinned: int


@dataclass
class Protection:
    """What the agent has learnt about a rank, and plans for it."""

    reason: str = "no optimizer step has run yet"
    """Why the last gate made no point, or could not hold the update."""
    barred: str = ""
    """Why just-in-time points are not to be trusted for this job."""
    unreplayable: str = ""
    no_snapshot: str = ""
    validated: str = "not yet"
    next_validation: int = 1
    is_rehearsing: bool = False
    live_bytes: int = 0
    snapshot_seconds: float = 0.0
    """For which the last snapshot held up the device."""
    copied_bytes: int = 0
    copy_seconds: float = 0.0
    warned_at: float = -math.inf
    step_seconds: float = 0.0
    checkpoint_step: int = 0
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


def memory_file(name: str, size: int = 0) -> int:
    file = os.memfd_create(f"mulligan-{name}")
    os.ftruncate(file, size)
    return file


def new_files(log_budget: int) -> SharedFiles:
    try:
        log = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)
    except OSError:  # some sandboxes have no O_TMPFILE
        log = memory_file("log")
    os.ftruncate(log, log_budget)
    return SharedFiles(
        memory_file("channel", CHANNEL_BYTES), log, memory_file("catalog"), memory_file("pinned")
    )


def _spill_file(folder: Path | None) -> int:
    if folder is None:
        return NO_FILE
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.dup(file.fileno())


def _parent_of(pid: int) -> int | None:
    try:
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    except OSError:
        return None


class Trainer:
    def __init__(
        self, number: int, attach: Attach, files: SharedFiles, lifeline: Lifeline, spill_dir: Path | None
    ) -> None:
        self.number, self.pid, self.environment = number, attach.pid, attach.environment
        self.gpus = list(attach.gpus)
        """The machine's index of each of its devices."""
        self.rank, self.world_size = -1, None
        for rank, size in _RANK_VARIABLES:
            if self.environment.get(rank, "").isdecimal() and self.environment.get(size, "").isdecimal():
                self.rank, self.world_size = int(self.environment[rank]), int(self.environment[size])
                break
        self.is_named = self.rank >= 0
        """Whether the rank is its launcher's or a communicator's, and not just a free number."""
        self.alive = True
        self.wait_status: int | None = None
        """How it ended, if that is known."""
        self._is_the_command = _parent_of(self.pid) == os.getpid()
        self.started = 0.0, 0
        """When its proxy was started, and the channel's progress then."""
        self.proxy: ProxyProcess | None = None
        self.libraries: dict[str, str] = {}
        self.communicators: dict[int, messages.Join] = {}
        self.protection = Protection()
        self.lent: list[Point] = []
        """Snapshots that a checkpoint is reading."""
        self.preload: Point | None = None
        """The replicated blocks of its just-in-time point, as a checkpoint has brought them."""

        self.shared_files, self.lifeline = files, lifeline
        self.private_stores = memory_file("private"), memory_file("private")
        self.pool = Pool(memory_file("snapshots"), _spill_file(spill_dir))
        self.channel = Channel(files.channel, files.log, files.catalog)
        self.shared: Any = self.channel.fields
        self.shared.log_bytes, self.shared.first_device = self.channel.log_bytes, attach.device
        self.shared.arena, self.shared.pinned = attach.arena, attach.arena + ARENA_BYTES

    @property
    def files(self) -> list[int]:
        return [*self.shared_files, *self.private_stores, *self.pool.files]

    @property
    def gpus_in_use(self) -> list[int]:
        mask = self.shared.devices_used or 1 << self.shared.first_device
        return [gpu for device, gpu in enumerate(self.gpus) if mask >> device & 1]

    @property
    def is_the_whole_job(self) -> bool:
        """It has no launcher, and has begun to train with no peers."""
        return self._is_the_command and not self.is_named and self.shared.steps_logged > 0

    def move(self, old: int, new: int) -> None:
        """For its next proxy. A swap, in case the script has made the new GPU visible to itself."""
        self.gpus = [{old: new, new: old}.get(gpu, gpu) for gpu in self.gpus]

    def counts(self) -> dict[str, Count]:
        """As dispatched so far."""
        shared = self.shared.comms
        return {join.name: read_count(shared[slot]) for slot, join in self.communicators.items()}

    def has_saved(self, point: Point, address: int, value: bytes) -> bool:
        """Whether device memory held this at one of its points."""
        source = self.pool if point.places else Pool(self.private_stores[point.store], NO_FILE)
        for block, place in zip(point.saved, point.places or one_after_another(point.saved), strict=True):
            if 0 <= (offset := address - block.address) <= block.bytes - len(value):
                source.read_into(place + offset, memoryview(found := bytearray(len(value))))
                return found == value
        return False

    def send(self, message: object) -> None:
        if self.proxy:
            self.proxy.send(message)

    def trim_log(self, position: int) -> None:
        """The pages go back before the head moves, so the shim never meets a hole and always gets zeros."""
        head, new_head = self.shared.head, position - position % lib.MG_LOG_CHUNK
        if new_head > head:
            start = self.channel.log + head % self.channel.log_bytes
            if _madvise(ctypes.c_void_p(start), ctypes.c_size_t(new_head - head), _MADV_REMOVE):
                ctypes.memset(start, 0, new_head - head)
            self.shared.head = new_head
            lib.mg_poke_trainer(self.shared)

    def close(self) -> None:
        self.channel.close()
        del self.shared
        self.lifeline.close()
        for file in self.files:
            os.close(file)
