"""Follows the weights' checksums from one update to the next, and tells the agent what it sees.

Only an update should change them. Whether anything else that does is the script or the hardware, is for a
replay to show.
"""

import time
from collections import deque
from collections.abc import Callable

from mulligan._native import ffi
from mulligan.messages import Inspection, Mark
from mulligan.points import Block
from mulligan.proxy.instruments import Instruments
from mulligan.proxy.memory import Memory
from mulligan.proxy.updates import MemoryMap
from mulligan.proxy.vendor import state

# For a rank without peers, which has no other use for the checksums.
_BUDGET = 0.003
_DRAIN_SECONDS = 0.001  # that it loses, besides the checksums' own time, by waiting for the device
_FIRST_STEPS = 32  # which are all checked
_STEPS_REMEMBERED = 100_000


class Inspector:
    """Whatever takes checksums needs an idle device."""

    def __init__(
        self, memory: Memory, instruments: Instruments, mode: Inspection, report: Callable[[Mark], None]
    ) -> None:
        self._memory, self._mode = memory, mode
        self._weights, self._private = instruments.tally(), instruments.tally()
        self.report = report
        self.blocks: tuple[Block, ...] = ()
        """The replicated blocks of the last update."""
        self.is_opaque = True
        """Whether one of their words may look like a NaN without being one."""
        self.thorough_until = 0
        """Up to this position, a replay checks every step."""
        self.undrained: deque[int] = deque(maxlen=_STEPS_REMEMBERED)
        """Steps in which the device could not be drained for a check, and will not be in a replay either."""
        self._sums: tuple[int, ...] | None = None
        self._found: Mark | None = None
        """Of this step's update, if that has begun."""
        self._next_check = 0.0
        self._sorted = ffi.NULL
        state.doubts_nan = self.is_on

    @property
    def is_on(self) -> bool:
        return self._mode != "off"

    @property
    def has_baseline(self) -> bool:
        return self._sums is not None

    def is_due(self, step: int, has_peers: bool) -> bool:
        """Whether to take checksums at the end of this step's update."""
        if self._mode != "auto":
            return self.is_on
        is_odd = bool(self._found and self._found.changed)
        return has_peers or is_odd or step < _FIRST_STEPS or time.monotonic() > self._next_check

    def rest(self, blocks: tuple[Block, ...], sums: tuple[int, ...] | None) -> None:
        """From here on these blocks are expected to keep these checksums."""
        if blocks != self.blocks:
            self._sorted = ffi.new("mg_range[]", sorted(blocks))
        self.blocks, self._sums, self._found = blocks, sums if self.is_on else None, None
        state.weights, state.weight_count = self._sorted, len(blocks) if self.is_on else 0

    def rest_as_found(self, blocks: tuple[Block, ...]) -> None:
        self.rest(blocks, self._weights.take(blocks) if self.is_on and self._are_mapped(blocks) else None)

    def is_intact(self) -> bool:
        return self._sums is None or not self._are_mapped(self.blocks) or self._take() == self._sums

    def look(self, step: int) -> Mark:
        """Between two updates. What it finds changed will not be found again."""
        if self._sums is None or not self._are_mapped(self.blocks):
            return Mark(step)
        sums = self._take()
        changed, self._sums = self._changed(self.blocks, sums), sums
        return Mark(step, changed)

    def scan(self, step: int) -> None:
        """For NaNs in the result of an update that was not checked at the time."""
        if self._sums is None and not self.is_opaque and self._are_mapped(self.blocks):
            sums = self._take()
            if self._weights.has_nan():
                self.report(Mark(step, after=hash(sums), has_nan=True))

    def before_update(self, step: int) -> None:
        if self._sums is not None and self._are_mapped(self.blocks):
            self.found(step, self.blocks, self._take())

    def found(self, step: int, blocks: tuple[Block, ...], sums: tuple[int, ...]) -> Mark | None:
        """The same, from checksums that the gate has taken."""
        if self.is_on:
            # State that this update will make has not been written yet.
            old = set(self.blocks) if blocks != self.blocks else None
            known = sums if old is None else tuple(s for b, s in zip(blocks, sums, strict=True) if b in old)
            self._found = Mark(step, self._changed(blocks, sums), hash(known))
        return self._found

    def begin_update(self) -> None:
        self._sums, state.weight_count = None, len(self.blocks) if self.is_on else 0

    def after_update(self, step: int, memory_map: MemoryMap) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the checksums of the replicated blocks and of the private ones."""
        sums = self._take(memory_map.replicated)
        private = self._private.take(memory_map.private)
        if mark := self.left(step, memory_map, sums, private, self._weights.has_nan()):
            self.report(mark)
        return sums, private

    def left(
        self, step: int, memory_map: MemoryMap, sums: tuple[int, ...], private: tuple[int, ...], nan: bool
    ) -> Mark | None:
        """The same, from checksums that the gate has taken. The caller reports the result."""
        found, old = self._found or Mark(step), self.blocks
        self.rest(memory_map.replicated, sums)
        if not self.is_on:
            return None
        # What the script has freed meanwhile may hold anything.
        kept = set(self.blocks) if found.changed else ()
        changed = tuple(index for index in found.changed if old[index] in kept)
        before = found.before if old == self.blocks else None
        # Gradients have been through a collective, and say nothing of where an error began.
        shared = set(memory_map.inputs)
        own = [each for block, each in zip(memory_map.private, private, strict=True) if block not in shared]
        return Mark(step, changed, before, hash(sums), sum(own) % 2**64, nan and not memory_map.is_opaque)

    def _are_mapped(self, blocks: tuple[Block, ...]) -> bool:
        return all(map(self._memory.segment_of, blocks))

    def _take(self, blocks: tuple[Block, ...] | None = None) -> tuple[int, ...]:
        start = time.monotonic()
        sums = self._weights.take(self.blocks if blocks is None else blocks)
        now = time.monotonic()
        self._next_check = now + 2 * (now - start + _DRAIN_SECONDS) / _BUDGET
        return sums

    def _changed(self, blocks: tuple[Block, ...], sums: tuple[int, ...]) -> tuple[int, ...]:
        if self._sums is None or (sums == self._sums and blocks == self.blocks):
            return ()
        now = dict(zip(blocks, sums, strict=True))
        pairs = enumerate(zip(self.blocks, self._sums, strict=True))
        return tuple(index for index, (block, was) in pairs if now.get(block, was) != was)
