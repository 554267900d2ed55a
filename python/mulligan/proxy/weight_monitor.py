"""Follows the weights' checksums from one update to the next, and tells the agent what it sees.

Only an update should change them. If anything else does, a replay shows whether it was the script or the
hardware. Between two updates, dispatch/checks.c checks the blocks that are in use.
"""

import dataclasses
import threading
from collections import deque
from collections.abc import Callable

from mulligan._native import ffi, lib
from mulligan.protocol.messages import ChecksumReport, Inspection, WeightsRead
from mulligan.protocol.points import Block, Segment
from mulligan.proxy.checksums import queue_behind_job
from mulligan.proxy.device_kernels import DeviceKernels
from mulligan.proxy.memory import Memory
from mulligan.proxy.updates import MemoryMap
from mulligan.proxy.vendor import check, state

_STEPS_REMEMBERED = 100_000


def _sizes(blocks: tuple[Block, ...]) -> list[int]:
    return [block.bytes for block in blocks]


class WeightMonitor:
    """Taking checksums needs an idle device. The `queue` methods put them behind its work instead."""

    def __init__(
        self,
        memory: Memory,
        device_kernels: DeviceKernels,
        mode: Inspection,
        report: Callable[[ChecksumReport], None],
    ) -> None:
        self._memory, self.is_on = memory, mode != "off"
        self._weights, self._private = device_kernels.new_checksums(), device_kernels.new_checksums()
        self.report = report
        self.blocks: tuple[Block, ...] = ()
        """The replicated blocks of the last update."""
        self.undrained: deque[int] = deque(maxlen=_STEPS_REMEMBERED)
        """Steps in which the device could not be drained for a check, and will not be in a replay either."""
        self._expected: tuple[int, ...] | None = None
        self._found: ChecksumReport | None = None
        """What this step's update found, if it has begun."""
        self._queued: tuple[int, tuple[int, ...]] | None = None
        """The step whose first checksums are still to be read, and what they should be."""
        self._listed: tuple[Block, ...] | None = None
        """The blocks as the dispatch loop last got them."""
        self._has_freed = self._had_freed = self._was_resized = False
        state.holds_nans, state.has_check_budget = self.is_on, mode == "auto"

    @property
    def has_baseline(self) -> bool:
        return self._expected is not None

    def report_holds(self, send: Callable[[WeightsRead], None]) -> None:
        """Reports each stream that a check holds. That stream may be blocking the device thread."""

        def watch() -> None:
            while True:
                send(WeightsRead(self._changes(lib.mg_await_hold()), is_held=True))

        threading.Thread(target=watch, name="holds", daemon=True).start()

    def expect(
        self, blocks: tuple[Block, ...], checksums: tuple[int, ...] | None, are_new: bool = False
    ) -> None:
        """From here on these blocks are expected to keep these checksums."""
        self.blocks, self._expected = blocks, checksums if self.is_on else None
        self._found = self._queued = None
        state.is_resting = self._expected is not None
        state.has_exported = state.stops_any_read = False
        if self._expected is None:
            return
        if are_new or blocks != self._listed:
            devices = self._memory.devices_of(blocks)
            places = [(*block, device) for block, device in zip(blocks, devices, strict=True)]
            lib.mg_list_weights(places, len(places), are_new)
            self._listed = blocks
        lib.mg_expect_sums(self._expected, True)

    def expect_as_found(self, blocks: tuple[Block, ...]) -> None:
        are_mapped = self.is_on and all(map(self._memory.segment_of, blocks))
        self.expect(blocks, self._weights.take(blocks) if are_mapped else None)

    def before_unmapping(self, segment: Segment | None) -> None:
        """Weights that lay in it are gone, and the others are not checked until the next update."""
        start, size, _ = segment or (0, 0, 0)
        if any(address < start + size and start < address + length for address, length in self.blocks):
            self._expected, self._listed, state.is_resting = None, None, False

    def expected_of(self, blocks: tuple[Block, ...]) -> tuple[int, ...] | None:
        """Their checksums as the last update left them, if those were taken."""
        return self._expected if blocks == self.blocks else None

    def is_intact(self) -> bool:
        return self._expected is None or self._weights.take(self.blocks) == self._expected

    def check_now(self, step: int) -> ChecksumReport:
        """Reports what has changed, and only once. Inside an update, it gives that update's findings."""
        if self._expected is None:
            return self.findings(step)
        checksums = self._weights.take(self.blocks)
        report, self._expected = self._compare(step, self._expected, self.blocks, checksums), checksums
        lib.mg_expect_sums(checksums, False)
        return report

    def before_update(self, step: int) -> None:
        if self._expected is not None:
            self.note_before(step, self.blocks, self._weights.take(self.blocks))

    def queue_before(self, step: int) -> None:
        """The update waits for these checksums. Let the service streams finish before the next call."""
        if self._expected is not None:
            self.queue(self.blocks)
            self._queued = step, self._expected
            for device in self._weights.devices:
                check(lib.mg_lead_streams(device))

    def note_before(
        self, step: int, blocks: tuple[Block, ...], checksums: tuple[int, ...]
    ) -> ChecksumReport | None:
        """Takes the checksums that the gate has computed before an update."""
        if not self.is_on:
            return None
        self._has_freed = lib.mg_has_freed_state()
        # State that this update will make has not been written yet.
        old = set(self.blocks) if blocks != self.blocks else None
        pairs = zip(blocks, checksums, strict=True)
        known = checksums if old is None else tuple(each for block, each in pairs if block in old)
        if self._expected is None:
            report = ChecksumReport(step)
        else:
            report = self._compare(step, self._expected, blocks, checksums)
        self._found = dataclasses.replace(report, before=hash(known))
        return self.findings(step)

    def findings(self, step: int) -> ChecksumReport:
        """What the update found as it began."""
        if self._queued:
            (begun, expected), checksums, self._queued = self._queued, self._weights.read(), None
            report = self._compare(begun, expected, self.blocks, checksums)
            self._found = dataclasses.replace(report, before=hash(checksums))
        return self._found or ChecksumReport(step)

    def begin_update(self) -> None:
        self._expected, self._has_freed = None, lib.mg_has_freed_state()
        lib.mg_begin_update()

    def after_update(self, step: int, memory_map: MemoryMap) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the checksums of the replicated blocks and of the private ones."""
        self.findings(step)
        checksums = self._weights.take(memory_map.replicated)
        private = self._private.take(memory_map.private)
        if report := self.note_after(step, memory_map, checksums, private, self._weights.has_nan()):
            self.report(report)
        return checksums, private

    def queue(self, blocks: tuple[Block, ...]) -> None:
        """Call `findings` first, if earlier checksums are still to be read."""
        self._weights.plan(blocks)
        queue_behind_job(self._weights)

    def read_after(self, step: int, memory_map: MemoryMap) -> None:
        if report := self.note_after(step, memory_map, self._weights.read(), None, self._weights.has_nan()):
            self.report(report)

    def note_after(
        self,
        step: int,
        memory_map: MemoryMap,
        checksums: tuple[int, ...],
        private: tuple[int, ...] | None,
        nan: bool,
    ) -> ChecksumReport | None:
        """Takes the checksums from after an update. The caller reports the result."""
        blocks, old = memory_map.replicated, self.blocks
        found = self.findings(step)
        # Some optimizers change the size of their state at every step, and some scripts replace a buffer.
        is_resized = blocks != old and _sizes(blocks) != _sizes(old)
        is_replaced = self._is_replaced(blocks)
        is_new = bool(old and blocks) and (is_replaced or (is_resized and not self._was_resized))
        self._was_resized, self._had_freed = is_resized and bool(old), self._has_freed
        self.expect(blocks, checksums, is_replaced)
        if not self.is_on:
            return None
        # Gradients have been through a collective, and say nothing of where an error began.
        shared, pairs = set(memory_map.inputs), zip(memory_map.private, private or (), strict=False)
        own = sum(each for block, each in pairs if block not in shared) % 2**64
        return dataclasses.replace(
            found,
            step=step,
            before=found.before if old == blocks else None,
            after=hash(checksums),
            private=None if private is None else own,
            has_nan=nan and not memory_map.is_opaque,
            is_new_model=is_new and not state.validating and state.cursor > state.thorough_until,
        )

    def _is_replaced(self, blocks: tuple[Block, ...]) -> bool:
        """Whether the script has let go of the last update's weights. Others may have their places."""
        is_same = blocks == self.blocks and self._found is not None and not state.has_freed_weights
        return self._has_freed and not self._had_freed and not is_same

    def _compare(
        self, step: int, expected: tuple[int, ...], blocks: tuple[Block, ...], checksums: tuple[int, ...]
    ) -> ChecksumReport:
        """The report includes what the checks since the last update saw, even if it has been changed back."""
        if checksums != expected or blocks != self.blocks:
            now = dict(zip(blocks, checksums, strict=True))
            for index, (block, was) in enumerate(zip(self.blocks, expected, strict=True)):
                if now.get(block, was) != was:
                    lib.mg_note_change(index, now[block])
        report = self._changes(step)
        lib.mg_learn_calls()
        return report

    def _changes(self, step: int) -> ChecksumReport:
        room = ffi.new("mg_change[]", len(self.blocks))
        changes = list(room[0 : lib.mg_list_changes(room, len(room))])
        unexplained = tuple(each.index for each in changes if not each.is_explained)
        return ChecksumReport(step, tuple(each.index for each in changes), unexplained=unexplained)
