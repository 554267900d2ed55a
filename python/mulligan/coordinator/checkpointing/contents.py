"""What each node is told to save of its ranks."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from mulligan.coordinator.ranks import Ranks
from mulligan.errors import MulliganError
from mulligan.job.history import name_ranks
from mulligan.protocol import orders
from mulligan.protocol.gate import is_consistent
from mulligan.protocol.points import Point, RecoveryPoints
from mulligan.protocol.trainer import Node, Trainer

Rescued = Mapping[Trainer, orders.Rescued]
"""Frozen ranks, with state that is newer than their snapshots. All others are saved as those."""


def newest(trainer: Trainer, rescued: Rescued) -> Point:
    points = trainer.points
    point = (rescued[trainer].replayed or points.point) if trainer in rescued else None
    if not (point := point or points.snapshot):
        why = trainer.snapshots.no_snapshot or "it has not come to a place for one"
        raise MulliganError(f"{trainer.name} has no snapshot: {why}")
    return point


def with_weights(ranks: Ranks) -> list[Trainer]:
    """The groups whose ranks have taken an optimizer step. One that has exited gives way to any that runs."""
    groups = [group for group in ranks.groups() if any(m.shared.step and not m.is_helper for m in group)]
    return [member for group in [g for g in groups if not g.has_exited] or groups for member in group]


def check(trainers: Iterable[Trainer], rescued: Rescued) -> None:
    in_order = sorted(trainers, key=lambda trainer: trainer.rank)
    if not is_consistent([newest(each, rescued).objects.counts for each in in_order if each not in rescued]):
        raise MulliganError("the ranks have no snapshot in common")


def orders_for(
    trainers: Iterable[Trainer], nodes: Collection[Node], rescued: Rescued, steps_done: int = 0
) -> dict[Node, orders.Capture]:
    """`steps_done` is the step if no process uses a GPU any more."""
    states: dict[Node, dict[int, orders.PersistedRankState]] = {node: {} for node in nodes}
    newer: dict[Node, dict[int, orders.Rescued]] = {node: {} for node in nodes}
    steps = []
    for trainer in trainers:
        if trainer.node not in states:
            continue
        points = RecoveryPoints(trainer.points.snapshot)
        if trainer in rescued:
            newer[trainer.node][trainer.number] = rescued[trainer]
            points = points if rescued[trainer].replayed else trainer.points
        states[trainer.node][trainer.number] = trainer.persisted(points)
        if not trainer.is_helper:
            steps.append(newest(trainer, rescued).iteration.number)
    step = min(steps, default=steps_done)
    return {node: orders.Capture(states[node], newer[node], step) for node in nodes}


def device_orders_for(
    trainers: Collection[Trainer], nodes: Collection[Node], rescued: Rescued, no_processes: str
) -> dict[Node, orders.Capture]:
    """Ranks of other nodes than these are lost. Their weights must be on a rank that is not."""
    if not trainers:
        raise MulliganError("no optimizer step has run")
    if any(each.validation.is_validating for each in trainers):
        raise MulliganError("the newest snapshot has yet to be shown to be good")
    check(trainers, rescued)
    plans, note = orders_for(trainers, nodes, rescued), ""
    if lost := [each for each in trainers if each.node not in plans]:
        held = {_weights_of(each) for each in trainers if each.node in plans} - {None}
        if alone := sorted(each.rank for each in lost if _weights_of(each) not in held):
            raise MulliganError(f"no rank that is left has the weights of {name_ranks(alone)}")
        note = (
            f"A node was lost with {name_ranks(sorted(each.rank for each in lost))}. Other ranks had the same"
            " weights. What was a lost rank's own, such as its share of ZeRO's state, is missing."
        )
    return {node: replace(plan, no_processes=no_processes, note=note) for node, plan in plans.items()}


def _weights_of(trainer: Trainer) -> int | None:
    """Their checksum in its snapshot, if that is known."""
    snapshot = trainer.points.snapshot
    return snapshot.handle.weights if snapshot and snapshot.handle else None
