"""What each node is told to save of its ranks."""

from collections.abc import Collection, Mapping, Sequence

from mulligan.coordinator.referee import Referee
from mulligan.errors import MulliganError
from mulligan.protocol import orders
from mulligan.protocol.points import Holdings, is_consistent
from mulligan.protocol.trainer import Host, Trainer

Weights = Mapping[Trainer, Sequence[orders.Share]]
"""Ranks that are frozen at their just-in-time point. All others are saved as a snapshot and a log."""


def check(referee: Referee, weights: Weights) -> None:
    counts = []
    for trainer in sorted(referee.trainers.values(), key=lambda trainer: trainer.rank):
        protection, snapshot = trainer.protection, referee.gates.holdings[trainer.number].snapshot
        if protection.unreplayable:
            raise MulliganError(f"on rank {trainer.rank}, {protection.unreplayable}")
        if trainer not in weights:
            if snapshot is None:
                why = protection.no_snapshot or "it has not come to a place for one"
                raise MulliganError(f"rank {trainer.rank} has no snapshot: {why}")
            counts.append(snapshot.objects.counts)
    if not is_consistent(counts):
        raise MulliganError("the ranks have no snapshot in common")


def orders_for(
    referee: Referee, hosts: Collection[Host], weights: Weights, steps_done: int
) -> dict[Host, orders.Capture]:
    standings: dict[Host, dict[int, orders.PersistedRankState]] = {host: {} for host in hosts}
    shares: dict[Host, dict[int, tuple[orders.Share, ...]]] = {host: {} for host in hosts}
    steps = []
    for number, trainer in referee.trainers.items():
        if trainer.host not in standings:
            continue
        held = referee.gates.holdings[number]
        if trainer in weights:
            shares[trainer.host][number] = tuple(weights[trainer])
        else:
            held = Holdings(held.snapshot)
        if not (newest := held.point or held.snapshot):
            raise MulliganError(f"rank {trainer.rank} has no snapshot: {trainer.protection.no_snapshot}")
        standings[trainer.host][number] = trainer.protection.standing(held)
        steps.append(newest.iteration.number)
    step = min(steps, default=steps_done)
    return {host: orders.Capture(standings[host], shares[host], step) for host in hosts}
