"""Every interleaving of 3 ranks and 2 faults. MULLIGAN_SOAK=1 adds deeper bounds, and -s shows the traces."""

import dataclasses
import os

import pytest

from mulligan.protocol.gate import Gates
from mulligan.protocol.messages import Snapshot
from mulligan.protocol.points import Point

from .explorer import CounterExample, explore
from .state import Job

_SAFE_ONLY = {"promises_one_step": False}
_JOBS = {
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
}
if os.environ.get("MULLIGAN_SOAK"):
    _JOBS |= _DEEPER_JOBS


class _CommitsRankByRank(Gates):
    def saved(self, rank: int, snapshot: Point | None) -> bool | None:
        self.holdings[rank] = dataclasses.replace(self.holdings[rank], snapshot=snapshot)
        return super().saved(rank, snapshot)


class _SavesOverTheOldSnapshot(Gates):
    def open(self, group, snapshot):
        replies = super().open(group, snapshot)
        return {
            rank: dataclasses.replace(reply, snapshot=Snapshot(kept=()) if snapshot else None)
            for rank, reply in replies.items()
        }


class _RemembersArrivalsThroughAFreeze(Gates):
    def freeze(self, group):
        waiting = dict(self.waiting)
        super().freeze(group)
        self.waiting = waiting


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
    assert result.sources >= ({"own", "peer", "snapshot"} if job.just_in_time else {"snapshot"})


def test_the_reductions_lose_no_ending():
    job = Job(ranks=2, steps=1, faults=1)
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
    trace = _counter_example(dataclasses.replace(_JOBS["snapshots alone"], gates=_CommitsRankByRank))
    assert "no snapshot in common" in trace


def test_a_snapshot_that_keeps_no_other_overwrites_the_committed_one():
    trace = _counter_example(dataclasses.replace(_JOBS["snapshots alone"], gates=_SavesOverTheOldSnapshot))
    assert "step 1 is restored from weights" in trace


def test_an_arrival_that_outlives_a_freeze_opens_the_gate_too_early():
    trace = _counter_example(Job(give_ups=0, snapshots=(False,), gates=_RemembersArrivalsThroughAFreeze))
    assert "that no replica has finished" in trace


def test_a_broken_refill_that_is_taken_for_a_wrong_checksum_costs_more_than_a_step():
    trace = _counter_example(Job(steps=1, give_ups=0, snapshots=(False,), refill_errors_are_seen=False))
    assert "although a healthy replica remains: a refill had the wrong checksum" in trace
