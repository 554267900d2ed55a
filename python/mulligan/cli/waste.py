"""The share of a job's time that failures take, if they come at random and at a constant rate. No I/O."""

import math
from dataclasses import dataclass

MOST_GPUS = 100_000
_LARGEST_EXPONENT = 500.0


@dataclass(frozen=True)
class Assumptions:
    """Times are in seconds."""

    gpu_lifetime: float
    """The mean time between one GPU's failures, counting its share of its node's and the network's."""
    step: float
    save: float
    """For which a checkpoint holds up the job."""
    restart: float
    """From a failure until the job trains again from a checkpoint."""
    recovery: float
    """The same for Mulligan, without the step that it replays."""
    overhead: float
    """What Mulligan adds to a healthy step."""
    fatal_share: float
    """Of failures that take a trainer with them, so that Mulligan too needs a checkpoint."""
    snapshot_every: int
    """The steps between two recovery points."""
    length: float | None
    """Of the job's work, if it has an end."""


@dataclass(frozen=True)
class Estimate:
    gpus: int
    seconds_between_failures: float
    checkpoint_interval_seconds: float
    periodic_waste: float
    mulligan_waste: float


def goodput(work: float, save: float, restart: float, between: float) -> float:
    """Daly's model: work is saved in pieces, and a failure may also strike a save or a restart."""
    if between == math.inf:
        return work / (work + save)
    piece, penalty = (min(seconds / between, _LARGEST_EXPONENT) for seconds in (work + save, restart))
    return work * math.exp(-penalty) / (between * math.expm1(piece))


def best_interval(save: float, step: float, between: float) -> float:
    """The goodput has one peak, below the time between failures, and the restart does not move it."""
    low, high = step, max(between, step)
    for _ in range(100):
        left, right = low * (high / low) ** (1 / 3), low * (high / low) ** (2 / 3)
        is_rising = goodput(left, save, 0, between) < goodput(right, save, 0, between)
        low, high = (left, high) if is_rising else (low, right)
    return low


def estimate(gpus: int, given: Assumptions) -> Estimate:
    def with_checkpoints(between: float) -> float:
        saving = goodput(interval_for(between), given.save, given.restart, between)
        # A short job does better never to save.
        return max(saving, goodput(given.length, 0, given.restart, between)) if given.length else saving

    def interval_for(between: float) -> float:
        return min(best_interval(given.save, given.step, between), given.length or math.inf)

    between, fatal = given.gpu_lifetime / gpus, given.fatal_share
    between_recoveries = between / (1 - fatal) if fatal < 1 else math.inf
    work = min(given.snapshot_every * given.step, given.length or math.inf)
    ours = goodput(work, given.overhead * work, given.recovery, between_recoveries)
    if fatal:
        ours *= with_checkpoints(between / fatal)
    return Estimate(gpus, between, interval_for(between), 1 - with_checkpoints(between), 1 - ours)
