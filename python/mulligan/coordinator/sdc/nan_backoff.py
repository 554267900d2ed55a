"""Which NaNs go to the script without a replay, so that a model's own get only a small share of the time."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from mulligan.coordinator.sdc.checksum_history import ChecksumHistory
from mulligan.job import intervals
from mulligan.protocol.messages import NanHeld
from mulligan.protocol.trainer import Trainer, is_exact


@dataclass
class _Record:
    nans_until: float | None = None
    overflows_until: float = 0.0
    confirmed_step: int = -1
    """The last in which a replay showed an overflow to be the model's."""
    skipped_step: int = -1
    """The last in which a gradient scaler was told of one that no replay had confirmed."""


class NanBackoff:
    def __init__(self, history: ChecksumHistory) -> None:
        self._history = history
        self._records: defaultdict[int, _Record] = defaultdict(_Record)

    def wants_replay(self, trainer: Trainer, held_nan: NanHeld, group: Sequence[Trainer]) -> bool:
        """If not, the read-back is delivered."""
        record, now = self._records[trainer.number], time.monotonic()
        if not held_nan.is_overflow:
            if held_nan.step <= record.skipped_step:  # a replay might take the update that the script skipped
                return False
            is_finite = self._history.is_finite(trainer.number)
            return record.nans_until is None or (is_finite and now >= record.nans_until)
        if held_nan.step == record.confirmed_step:
            return False
        # Healthy jobs overflow too, so only where a replay is known to be exact, and can do no harm.
        if now >= record.overflows_until and is_exact(group):
            return True
        for member in group:
            self._records[member.number].skipped_step = held_nan.step
        return False

    def nan(self, group: Sequence[Trainer], seconds: float) -> None:
        """After an inquiry that took so long, and did not find the hardware at fault."""
        for member in group:
            self._records[member.number].nans_until = time.monotonic() + seconds / intervals.BUDGET

    def overflow(self, group: Sequence[Trainer], step: int, seconds: float, is_confirmed: bool) -> None:
        for record in (self._records[member.number] for member in group):
            record.overflows_until = time.monotonic() + seconds / intervals.BUDGET
            if is_confirmed:
                record.confirmed_step = step
            else:
                record.skipped_step = step

    def forget(self, trainer: Trainer) -> None:
        self._records.pop(trainer.number, None)
