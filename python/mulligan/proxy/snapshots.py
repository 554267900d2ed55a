"""Takes and loads snapshots.

Most are overlapped with the next step: see overlapped_snapshot.py. Any other begins with a checksum of every
chunk, and what may change is copied before the device goes on. The weights and the optimizer's state can
still be copied during the step, and each chunk must then have kept its checksum.
"""

import contextlib
import dataclasses
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from mulligan._native import lib
from mulligan.job.intervals import SHORTEST_SECONDS, ExtraBudget
from mulligan.protocol import messages
from mulligan.protocol.points import Block, Point
from mulligan.protocol.pool import ON_DISK, Layout, Pool, chunks
from mulligan.proxy.copier import Copier, Copy, Item
from mulligan.proxy.device_kernels import DeviceKernels
from mulligan.proxy.loop import Loop
from mulligan.proxy.memory import Memory
from mulligan.proxy.overlapped_snapshot import MOST_UNPINNED, NeedsPinning, OverlappedSnapshot, Tools
from mulligan.proxy.pinning import PinnedFile, take_refusals
from mulligan.proxy.updates import MemoryMap
from mulligan.proxy.vendor import Failure, Fatal, state
from mulligan.proxy.weight_monitor import WeightMonitor

_TOUCH_NO_MEMORY = (lib.MG_OP_observed, lib.MG_OP_event_record, lib.MG_OP_event_wait, lib.MG_OP_fence)
_BACKOFF_GROWTH = 4


class _CopyMoved:
    """From the copier's threads to the loop."""


class _Presumption:
    """That some memory rests, or is dead. Each time in a row that it proves wrong, it waits longer."""

    def __init__(self) -> None:
        self._failures = self._wait = 0

    def is_made_for(self, order: messages.Snapshot) -> bool:
        """Only an extra snapshot may be risked on one that was wrong the last time."""
        is_made, self._wait = not (self._wait if order.is_extra else self._failures), max(self._wait - 1, 0)
        return is_made

    def note(self, was_right: bool) -> None:
        self._failures = 0 if was_right else self._failures + 1
        self._wait = 0 if was_right else _BACKOFF_GROWTH ** (self._failures - 1)


@dataclass
class _Unfinished:
    snapshot: Point | OverlappedSnapshot
    copy: Copy
    order: messages.Snapshot
    """Its `behind` says whether the weights are presumed to rest."""
    start: float
    cost: float
    copied_bytes: int = 0
    pause: float = dataclasses.field(init=False)
    """For which the device had none of the job's work at first."""
    idle_since: float | None = None

    def __post_init__(self) -> None:
        self.pause = time.monotonic() - self.start


class Snapshots:
    def __init__(self, pool: Pool, loop: Loop, memory: Memory, device_kernels: DeviceKernels) -> None:
        self._loop, self._memory, self._device_kernels = loop, memory, device_kernels
        self._pinned = PinnedFile(pool.memory_file)
        self._copier = Copier(pool, self._pinned, device_kernels)
        self._tools = Tools(loop, self._copier, self._pinned, device_kernels.new_checksums())
        self._unfinished: _Unfinished | None = None
        self._resting, self._dead, self._budget = _Presumption(), _Presumption(), ExtraBudget()
        loop.handlers[_CopyMoved] = lambda _: self._report_if_done()

    def take(
        self,
        here: Point,
        live: Sequence[Block],
        memory_map: MemoryMap | None,
        order: messages.Snapshot,
        weight_monitor: WeightMonitor,
    ) -> Point | None:
        """The device must be idle. Tells the agent, and returns the snapshot if it is whole already."""
        start, resting = time.monotonic(), memory_map.replicated if memory_map else ()
        self._pinned.drop_cut_pages()
        if order.is_extra and (here.guarded or self._pinned.bytes_to_pin > MOST_UNPINNED):
            self._report(messages.Saved(None, 0.0), order)
            return None
        if order.behind and not self._resting.is_made_for(order):
            order = dataclasses.replace(order, behind=False)
        try:
            if memory_map and self._can_overlap(here, memory_map, order):
                self._overlap(here, memory_map, order, weight_monitor, start)
                return None
            return self._take_at_once(here, live, resting, order, weight_monitor, start)
        except (OSError, NeedsPinning) as error:
            self._loop.end_watch()
            self._fail(time.monotonic() - start, error, order)
            return None

    def _can_overlap(self, here: Point, memory_map: MemoryMap, order: messages.Snapshot) -> bool:
        if not order.behind or here.guarded or state.channel.devices_used.bit_count() != 1:
            return False
        if order.is_extra:
            return True
        needed = sum(each.saved_bytes for each in order.kept) + sum(size for _, size in memory_map.replicated)
        return needed <= self._pinned.pinned_bytes + MOST_UNPINNED

    def _overlap(
        self,
        here: Point,
        memory_map: MemoryMap,
        order: messages.Snapshot,
        weight_monitor: WeightMonitor,
        start: float,
    ) -> None:
        busy, resting, rest = time.thread_time(), memory_map.replicated, set(memory_map.live)
        checksums = weight_monitor.expected_of(resting) or self._device_kernels.checksums(resting)
        weights = [each for each in zip(resting, checksums, strict=True) if each[0] in rest]
        rest.difference_update(resting)
        snapshot = OverlappedSnapshot(self._tools, here, order, state.channel.devices_used.bit_length() - 1)
        if (dead := rest.intersection(memory_map.guarded)) and self._dead.is_made_for(order):
            rest -= snapshot.watch(dead)
        busy = time.thread_time() - busy
        snapshot.copy_private(sorted(rest))
        # Read-backs have gone ahead, so a script that is busy on its host has lost only the time before them.
        cost = busy if lib.mg_only_reads_follow() else time.monotonic() - start
        self._follow(_Unfinished(snapshot, snapshot.copy_weights(weights), order, start, cost))

    def _take_at_once(
        self,
        here: Point,
        live: Sequence[Block],
        resting: Sequence[Block],
        order: messages.Snapshot,
        weight_monitor: WeightMonitor,
        start: float,
    ) -> Point | None:
        released = self._released_next(here.position)
        # The script may yet use what a recovery has left out, and only the old snapshot leads back to it.
        if not released.issuperset(here.guarded) and any(not old.guarded for old in order.kept):
            raise Failure.unproven(
                "a snapshot is due, and the script still has memory that was presumed dead"
            )
        if order.lean:
            live = [block for block in live if block not in released]
        snapshot, items = self._lay_out(here, live, order)
        if not weight_monitor.is_intact():  # the agent has had the checksums of other weights
            self._report(messages.Saved(None, time.monotonic() - start), order)
            return None
        later = set(chunks(resting)) if order.behind else set()
        self._copy_now(item for item in items if item.chunk not in later)
        copy = self._copier.save(item for item in items if item.chunk in later)
        copied = sum(item.chunk.bytes for item in items)
        self._follow(_Unfinished(snapshot, copy, order, start, time.monotonic() - start, copied))
        self._report_if_done()
        return None if order.behind else snapshot

    def _follow(self, taken: _Unfinished) -> None:
        self._unfinished = taken
        taken.copy.on_progress(lambda: self._loop.link.post(_CopyMoved()))

    def copy_out(self, blocks: Sequence[Block], order: messages.Snapshot) -> Point:
        """Saves some blocks, which do not count as a snapshot. Raises OSError if there is no room."""
        saved, items = self._lay_out(Point(), blocks, order)
        self._copy_now(items)
        return saved

    def finish(self) -> None:
        """Waits for the copy. Call it before anything that would change or unmap what is being copied."""
        self._report_if_done()
        while taken := self._unfinished:
            # The wait costs nothing for as long as the device has other work.
            until = 0 if taken.idle_since else lib.MG_UNTIL_DRAINED
            if self._loop.run(state.cursor, lib.MG_SERVE_EARLY | until) == lib.MG_DONE:
                taken.idle_since = time.monotonic()
        if not self._loop.replaying:  # a new proxy's recovery comes first
            self._pinned.pin_in_background()
        for reason in take_refusals():
            self._loop.link.send(messages.Unpinned(reason))

    def abandon(self) -> None:
        self._loop.end_watch()
        if self._unfinished:
            self._unfinished.copy.cancel()
            self._unfinished = None

    def load(self, snapshot: Point, only: Container[Block] | None = None) -> None:
        with self.loading(snapshot, only):
            pass

    @contextlib.contextmanager
    def loading(self, snapshot: Point, only: Container[Block] | None = None) -> Iterator[None]:
        """Behind work that leaves the script's memory alone."""
        with self._loop.ignoring_freeze():
            self._loop.drain()
        items = [
            Item(chunk, self._memory.device_of(chunk), place)
            for chunk, place in zip(snapshot.saved, snapshot.places, strict=True)
            if only is None or chunk in only
        ]
        copy = self._copier.load(items)
        try:
            yield
        except BaseException:
            copy.cancel()
            raise
        try:
            copy.result()
        except OSError as error:
            raise Fatal(f"cannot read a snapshot back: {error.strerror}") from None

    def _copy_now(self, items: Iterable[Item]) -> None:
        """The device is idle, so there is nothing to check."""
        self._copier.save(item._replace(checksum=None) for item in items).result()

    def _lay_out(
        self, here: Point, blocks: Iterable[Block], order: messages.Snapshot
    ) -> tuple[Point, list[Item]]:
        """The snapshot, and those of its chunks that no earlier one holds."""
        saved = chunks(blocks)
        checksums = self._device_kernels.checksums(saved)
        layout, places, items = Layout(order.kept, order.memory), [], []
        for chunk, checksum in zip(saved, checksums, strict=True):
            if (place := layout.find(chunk, checksum)) is None:
                place = layout.take(chunk.bytes)
                items.append(Item(chunk, self._memory.device_of(chunk), place, checksum))
            places.append(place)
        return dataclasses.replace(here, saved=saved, saved_sums=checksums, places=tuple(places)), items

    def _released_next(self, start: int) -> set[Block]:
        """What the script lets go of before its next use of the device: the gradients, as a rule."""
        released, channel = set(), self._loop.channel
        for position, record in channel.records(start, state.channel.tail):
            if record.op == lib.MG_OP_release:
                release = channel.record(position, "release")
                released.add(Block(release.address, release.bytes))
            elif record.op not in (*_TOUCH_NO_MEMORY, lib.MG_OP_host_state):
                break
        return released

    def _report_if_done(self) -> None:
        taken = self._unfinished
        if taken is None or not taken.copy.is_done:
            return
        self._unfinished, snapshot, order = None, taken.snapshot, taken.order
        waited = time.monotonic() - taken.idle_since if taken.idle_since else 0
        try:
            changed = taken.copy.result()
        except (OSError, NeedsPinning) as error:
            self._loop.end_watch()
            self._fail(taken.cost + waited, error, order)
            return
        if isinstance(snapshot, OverlappedSnapshot) and not changed and (copy := snapshot.copy_rest()):
            taken.copy = copy
            self._follow(taken)
            return
        self._pinned.pin_in_background()
        if order.behind:
            self._resting.note(not changed)
        if (is_untouched := self._loop.end_watch()) is not None:
            self._dead.note(is_untouched)
        if changed or is_untouched is False:
            self._report(messages.Saved(None, taken.cost + waited), order)
            return
        if isinstance(snapshot, OverlappedSnapshot):
            taken.copied_bytes, snapshot = snapshot.copied_bytes, snapshot.result()
        figures = taken.cost + waited, taken.copied_bytes, time.monotonic() - taken.start
        self._report(messages.Saved(snapshot, *figures, idle_seconds=taken.pause + waited), order)

    def _fail(self, cost: float, error: OSError | NeedsPinning, order: messages.Snapshot) -> None:
        if isinstance(error, NeedsPinning) and error.end < ON_DISK:
            self._pinned.extend(error.end)
            self._report(messages.Saved(None, cost), order)
        elif isinstance(error, NeedsPinning) or order.is_extra:
            self._report(messages.Saved(None, cost, wait=SHORTEST_SECONDS), order)
        else:
            obstacle = f"a snapshot could not be stored: {error.strerror}"
            self._report(messages.Saved(None, cost, obstacle=obstacle), order)

    def _report(self, saved: messages.Saved, order: messages.Snapshot) -> None:
        wait = max(self._budget.spend(saved.seconds * order.is_extra, time.monotonic()), saved.wait)
        self._loop.link.send(dataclasses.replace(saved, wait=wait))
