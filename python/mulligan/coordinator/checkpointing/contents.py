"""What each node is told to save of its ranks."""

from collections.abc import Collection, Mapping, Sequence

from mulligan.coordinator.ranks import Ranks, check_replayable
from mulligan.errors import MulliganError
from mulligan.protocol import orders
from mulligan.protocol.gate import is_consistent
from mulligan.protocol.points import RecoveryPoints
from mulligan.protocol.trainer import Node, Trainer

Weights = Mapping[Trainer, Sequence[orders.Share]]
"""Ranks that are frozen at their just-in-time point. All others are saved as a snapshot and a log."""


def check(ranks: Ranks, weights: Weights) -> None:
    counts = []
    for trainer in sorted(ranks, key=lambda trainer: trainer.rank):
        check_replayable([trainer])
        if trainer not in weights:
            if (snapshot := trainer.points.snapshot) is None:
                why = trainer.snapshots.no_snapshot or "it has not come to a place for one"
                raise MulliganError(f"{trainer.name} has no snapshot: {why}")
            counts.append(snapshot.objects.counts)
    if not is_consistent(counts):
        raise MulliganError("the ranks have no snapshot in common")


def orders_for(ranks: Ranks, nodes: Collection[Node], weights: Weights) -> dict[Node, orders.Capture]:
    states: dict[Node, dict[int, orders.PersistedRankState]] = {node: {} for node in nodes}
    shares: dict[Node, dict[int, tuple[orders.Share, ...]]] = {node: {} for node in nodes}
    steps = []
    for trainer in ranks:
        if trainer.node not in states:
            continue
        number, points = trainer.number, trainer.points
        if trainer in weights:
            shares[trainer.node][number] = tuple(weights[trainer])
        else:
            points = RecoveryPoints(points.snapshot)
        if not (newest := points.point or points.snapshot):
            raise MulliganError(f"{trainer.name} has no snapshot: {trainer.snapshots.no_snapshot}")
        states[trainer.node][number] = trainer.persisted(points)
        if not trainer.is_helper:
            steps.append(newest.iteration.number)
    step = min(steps, default=ranks.steps_done)
    return {node: orders.Capture(states[node], shares[node], step) for node in nodes}
