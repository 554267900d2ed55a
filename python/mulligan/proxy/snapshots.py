"""Takes and loads snapshots.

What may change is copied before the device goes on. Weights and optimizer state should not change until the
next update, so they are copied during the step. Each chunk must then still have the checksum of the point.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from mulligan._native import lib
from mulligan.protocol import messages
from mulligan.protocol.points import Block, Point
from mulligan.protocol.pool import Pool, arrange, chunks
from mulligan.proxy.copier import Copier, Copy, Item
from mulligan.proxy.device_kernels import DeviceKernels
from mulligan.proxy.loop import Loop
from mulligan.proxy.memory import Memory
from mulligan.proxy.pinning import PinnedFile, take_refusals
from mulligan.proxy.vendor import Failure, Fatal, state

_TOUCH_NO_MEMORY = (lib.MG_OP_observed, lib.MG_OP_event_record, lib.MG_OP_event_wait, lib.MG_OP_fence)


class _CopyMoved:
    """From the copier's threads to the loop."""


@dataclass
class _Unfinished:
    snapshot: Point
    copy: Copy
    copied_bytes: int
    start: float
    stall: float
    idle_since: float | None = None


class Snapshots:
    def __init__(self, pool: Pool, loop: Loop, memory: Memory, device_kernels: DeviceKernels) -> None:
        self._loop, self._memory, self._device_kernels = loop, memory, device_kernels
        self._pinned = PinnedFile(pool.memory_file)
        self._copier = Copier(pool, self._pinned, device_kernels)
        self._unfinished: _Unfinished | None = None
        self._changing: set[Block] = set()
        """Chunks that the script has been seen to write between updates."""
        loop.handlers[_CopyMoved] = lambda _: self._report_if_done()

    def take(
        self,
        here: Point,
        live: Sequence[Block],
        resting: Sequence[Block],
        order: messages.Snapshot,
        is_intact: Callable[[], bool],
    ) -> Point | None:
        """The device must be idle. Tells the agent, and returns the snapshot if it is whole already.

        `is_intact` says whether the weights are still those that the agent has had the checksums of.
        """
        start = time.monotonic()
        released = self._released_next(here.position)
        # The script may yet use what a recovery has left out, and only the old snapshot leads back to it.
        if not released.issuperset(here.guarded) and any(not old.guarded for old in order.kept):
            raise Failure.unproven(
                "a snapshot is due, and the script still has memory that was presumed dead"
            )
        if order.lean:
            live = [block for block in live if block not in released]
        snapshot, items = self._lay_out(here, live, order)
        if not is_intact():
            self._loop.link.send(messages.Saved(None, time.monotonic() - start))
            return None
        later = set(chunks(resting)) - self._changing if order.behind else set()
        copied = sum(item.chunk.bytes for item in items)
        try:
            self._copy_now(item for item in items if item.chunk not in later)
        except OSError as error:
            self._fail(time.monotonic() - start, error)
            return None
        copy = self._copier.save(item for item in items if item.chunk in later)
        self._unfinished = _Unfinished(snapshot, copy, copied, start, time.monotonic() - start)
        copy.on_progress(lambda: self._loop.link.post(_CopyMoved()))
        self._report_if_done()
        return None if order.behind else snapshot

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
        keys = list(zip(saved, checksums, strict=True))
        places = {
            (chunk, checksum): place
            for old in order.kept
            for chunk, checksum, place in zip(old.saved, old.saved_sums, old.places, strict=True)
        }
        fresh = [key for key in keys if key not in places]
        gaps = arrange((chunk.bytes for chunk, _ in fresh), order.kept, order.memory)
        places.update(zip(fresh, gaps, strict=True))
        snapshot = dataclasses.replace(
            here, saved=saved, saved_sums=checksums, places=tuple(places[key] for key in keys)
        )
        return snapshot, [Item(key[0], self._memory.device_of(key[0]), places[key], key[1]) for key in fresh]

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
        self._unfinished = None
        stall = taken.stall + (time.monotonic() - taken.idle_since if taken.idle_since else 0)
        try:
            changed = taken.copy.result()
        except OSError as error:
            self._fail(stall, error)
            return
        self._pinned.pin_in_background()
        if changed:
            # Which chunks are caught is a matter of timing, so none of them is trusted again.
            self._changing = set(taken.snapshot.saved)
            self._loop.link.send(messages.Saved(None, stall))
        else:
            seconds = time.monotonic() - taken.start
            self._loop.link.send(messages.Saved(taken.snapshot, stall, taken.copied_bytes, seconds))

    def _fail(self, stall: float, error: OSError) -> None:
        obstacle = f"a snapshot could not be stored: {error.strerror}"
        self._loop.link.send(messages.Saved(None, stall, obstacle=obstacle))
