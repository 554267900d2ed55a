"""Every interleaving of a few ranks and faults. MULLIGAN_SOAK=1 adds deeper bounds; -s shows the traces."""

import dataclasses
import os

import pytest

from mulligan.coordinator.cluster.recall import Recalls
from mulligan.protocol.gate import BoardRounds, GateState
from mulligan.protocol.messages import Snapshot
from mulligan.protocol.points import Point

from .explorer import CounterExample, explore
from .state import Job

_SAFE_ONLY = {"promises_one_step": False}
_BOARD = Job(board=True, faults=1, give_ups=0, snapshots=(False,))
_LEASE = Job(cluster=True, ranks=2, faults=1, give_ups=0, snapshots=(False,))
_JOBS = {
    "the board": _BOARD,
    "the board, with two faults": dataclasses.replace(_BOARD, ranks=2, faults=2),
    "a lease": _LEASE,
    "a lease is recalled with no fault": dataclasses.replace(
        _LEASE, steps=3, faults=0, recalls=1, until_step=3
    ),
    "ranks that step together": Job(give_ups=0),
    "a gate is given up between snapshots, with one fault": Job(faults=1),
    "a gate is given up in the only step": Job(steps=1),
    "the update changes private memory": Job(skippable=False, give_ups=0, snapshots=(True,), **_SAFE_ONLY),
    "snapshots alone": Job(held=False, just_in_time=False, give_ups=0, snapshots=(True,)),
}
_DEEPER_JOBS = {
    "a gate is given up": Job(),
    "three steps": Job(steps=3, give_ups=0),
    "three faults": Job(faults=3, give_ups=0),
    "the update changes private memory, deeper": Job(skippable=False, **_SAFE_ONLY),
    "the update cannot be held": Job(held=False, **_SAFE_ONLY),
    "a broken refill goes unseen": Job(give_ups=0, refill_errors_are_seen=False, **_SAFE_ONLY),
    "the board, with snapshots and a gate that is given up": Job(board=True, faults=1),
    "the board, with two faults among three ranks": dataclasses.replace(_BOARD, faults=2),
    "a lease that is recalled, and a fault": dataclasses.replace(_LEASE, recalls=1),
    "a lease, with snapshots": dataclasses.replace(_LEASE, snapshots=(False, True)),
    "a lease over two gates": dataclasses.replace(_LEASE, steps=3),
    "a lease on three nodes is recalled": dataclasses.replace(_LEASE, ranks=3, faults=0, recalls=1),
}
if os.environ.get("MULLIGAN_SOAK"):
    _JOBS |= _DEEPER_JOBS


class _CommitsRankByRank(GateState):
    def saved(self, rank: int, snapshot: Point | None) -> bool | None:
        self.set_snapshot(rank, snapshot)
        return super().saved(rank, snapshot)


class _SavesOverTheOldSnapshot(GateState):
    def open(self, group, snapshot):
        replies = super().open(group, snapshot)
        return {
            rank: dataclasses.replace(reply, snapshot=Snapshot(kept=()) if snapshot else None)
            for rank, reply in replies.items()
        }


class _RemembersArrivalsThroughAFreeze(GateState):
    def cancel(self, group):
        waiting = dict(self.waiting)
        super().cancel(group)
        self.waiting = waiting


class _FreezesWithoutHearing(GateState):
    def freeze(self, old_epochs, epoch, unheard, hear):
        super().freeze(old_epochs, epoch, unheard, lambda rank, _, message: hear(rank, epoch - 1, message))


class _KeepsItsRoundThroughARecovery(BoardRounds):
    def take(self, epoch):
        return super().take(self._epoch)


class _ForgetsAGateThatOpenedOnOneNode(Recalls):
    def finish(self, gate):
        self._reports = [dataclasses.replace(report, gate=0) for report in self._reports]
        return super().finish(gate)


class _SettlesOnTheFirstAnswer(Recalls):
    @property
    def is_settled(self):
        return len(self._awaited) < _LEASE.ranks


class _HoldsNoMessage(Recalls):
    def holds(self, message):
        return False


def _counter_example(job: Job) -> str:
    with pytest.raises(CounterExample) as caught:
        explore(job)
    print(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("name", _JOBS)
def test_no_interleaving_breaks_an_invariant(name):
    job = _JOBS[name]
    result = explore(job)
    print(f"{name}: {result.states} states")
    assert result.endings
    sources = {"own", "peer", "snapshot"} if job.just_in_time else {"snapshot"}
    assert result.sources >= sources if job.faults else not result.sources


@pytest.mark.parametrize("job", [Job(ranks=2, steps=1, faults=1), dataclasses.replace(_BOARD, ranks=2)])
def test_the_reductions_lose_no_ending(job):
    reduced, whole = explore(job), explore(job, reduce=False)
    assert reduced.states < whole.states
    assert (reduced.endings, reduced.sources) == (whole.endings, whole.sources)


def test_without_the_gate_the_old_weights_exist_nowhere():
    trace = _counter_example(Job(held=False, give_ups=0, snapshots=(False,)))
    assert "although a healthy replica remains: no rank still holds" in trace


def test_without_the_freeze_an_abort_hands_garbage_to_a_script():
    trace = _counter_example(Job(freeze_first=False))
    assert "garbage from a peer's abort is delivered" in trace


def test_a_snapshot_that_commits_rank_by_rank_leaves_none_in_common():
    trace = _counter_example(dataclasses.replace(_JOBS["snapshots alone"], ranks=2, gate=_CommitsRankByRank))
    assert "no snapshot in common" in trace


def test_a_snapshot_that_keeps_no_other_overwrites_the_committed_one():
    trace = _counter_example(
        dataclasses.replace(_JOBS["snapshots alone"], ranks=2, gate=_SavesOverTheOldSnapshot)
    )
    assert "step 1 is restored from weights" in trace


def test_an_arrival_that_outlives_a_freeze_opens_the_gate_too_early():
    trace = _counter_example(Job(give_ups=0, snapshots=(False,), gate=_RemembersArrivalsThroughAFreeze))
    assert "that no replica has finished" in trace


def test_a_broken_refill_that_is_taken_for_a_wrong_checksum_costs_more_than_a_step():
    trace = _counter_example(Job(steps=1, give_ups=0, snapshots=(False,), refill_errors_are_seen=False))
    assert "although a healthy replica remains: a refill had the wrong checksum" in trace


def test_a_freeze_that_hears_no_last_arrival_loses_a_gate_that_was_passed_on_the_board():
    trace = _counter_example(dataclasses.replace(_BOARD, gate=_FreezesWithoutHearing))
    assert "although a healthy replica remains: no rank still holds" in trace
    assert "sees all on the board" in trace


def test_a_round_of_the_board_that_outlives_a_recovery_opens_on_old_posts():
    trace = _counter_example(dataclasses.replace(_BOARD, board_rounds=_KeepsItsRoundThroughARecovery))
    assert "on the board's word although a rank has not arrived" in trace


def test_a_recall_that_forgets_a_gate_which_opened_on_one_node_leaves_no_point_in_common():
    trace = _counter_example(dataclasses.replace(_LEASE, recall=_ForgetsAGateThatOpenedOnOneNode))
    assert "no just-in-time point in common" in trace


def test_an_abort_before_every_node_has_answered_hands_garbage_to_a_script():
    trace = _counter_example(dataclasses.replace(_LEASE, recall=_SettlesOnTheFirstAnswer))
    assert "garbage from a peer's abort is delivered" in trace


def test_a_seal_that_overtakes_the_recall_is_lost():
    trace = _counter_example(dataclasses.replace(_LEASE, recall=_HoldsNoMessage))
    assert "that no replica has finished" in trace
