"""Which NaNs go to the script without a replay, so that a model's own get only a small share of the time."""

import time

from mulligan.coordinator.ranks import Group
from mulligan.job import intervals
from mulligan.protocol.messages import NanHeld
from mulligan.protocol.trainer import Trainer


def wants_replay(trainer: Trainer, held_nan: NanHeld, group: Group, has_finite_weights: bool) -> bool:
    """If not, the read-back is delivered."""
    state, now = trainer.triage, time.monotonic()
    if not held_nan.is_overflow:
        if held_nan.step <= state.skipped_step:  # a replay might take the update that the script skipped
            return False
        return state.nans_until is None or (has_finite_weights and now >= state.nans_until)
    if held_nan.step == state.confirmed_step:
        return False
    # Healthy jobs overflow too, so only where a replay is known to be exact, and can do no harm.
    if now >= state.overflows_until and group.is_exact:
        return True
    for member in group:
        member.triage.skipped_step = held_nan.step
    return False


def after_nan(group: Group, seconds: float) -> None:
    """After an inquiry that took so long, and did not find the hardware at fault."""
    for member in group:
        member.triage.nans_until = time.monotonic() + seconds / intervals.BUDGET


def after_overflow(group: Group, step: int, seconds: float, is_confirmed: bool) -> None:
    for member in group:
        member.triage.overflows_until = time.monotonic() + seconds / intervals.BUDGET
        if is_confirmed:
            member.triage.confirmed_step = step
        else:
            member.triage.skipped_step = step
