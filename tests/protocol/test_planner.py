"""Which source the planner picks, and why."""

from dataclasses import replace

import pytest

from mulligan.coordinator.recovery.planner import Impossible, Plan, RankReport, has_replica, plan
from mulligan.protocol.points import Block, Communicator, Count, Objects, Point, RecoveryPoints, Seal

_OLD, _NEW, _GARBAGE = (10, 20), (11, 21), (98, 99)
_UNMAPPED = (None, None)


def _point(step: int, size: int = 2, ended: bool = False) -> Point:
    objects = Objects(communicators={0: Communicator("world", 0, 0, (), Count(size, step, 0), ended)})
    return Point(step, step=step, objects=objects, store=1, replicated=(Block(0, 64), Block(64, 32)))


def _sealed(size: int = 2, skippable: bool = True, ended: bool = False) -> RecoveryPoints:
    point = _point(5, size, ended)
    return RecoveryPoints(replace(_point(2, size), store=0), point, 1234, Seal(point, _NEW, skippable))


def _unsealed(size: int = 2) -> RecoveryPoints:
    return replace(_sealed(size), seal=None)


def _plan(*ranks: tuple[RecoveryPoints, tuple], epoch: int = 1, barred: str = "") -> Plan:
    reports = {
        n: RankReport(f"rank {n}", held, sums, sums == _UNMAPPED) for n, (held, sums) in enumerate(ranks)
    }
    return plan(reports, epoch, barred)


def _transfers(made: Plan, rank: int) -> list[tuple[bool, tuple[int, ...]]]:
    return [(transfer.sending, transfer.items) for transfer in made.restores[rank].transfers]


def _assert_snapshot(made: Plan, reason: str) -> None:
    assert made.source == "memory"
    assert reason in made.reason
    assert all(restore.from_snapshot and not restore.transfers for restore in made.restores.values())


def test_after_a_network_error_every_rank_uses_its_own_weights():
    made = _plan((_sealed(), _NEW), (_sealed(), _NEW))
    assert made.source == "own"
    assert [(r.point.step, r.checksums, r.transfers) for r in made.restores.values()] == [(5, _NEW, ())] * 2


def test_a_lost_context_is_refilled_from_a_replica():
    made = _plan((_sealed(), _UNMAPPED), (_sealed(), _NEW))
    assert made.source == "peer"
    assert (_transfers(made, 0), _transfers(made, 1)) == ([(False, (0, 1))], [(True, (0, 1))])
    assert made.restores[0].transfers[0].name == made.restores[1].transfers[0].name


@pytest.mark.parametrize("failed", [0, 1])
def test_the_reason_names_the_rank_that_has_failed_even_if_another_lacks_its_weights_too(failed):
    made = _plan(*((_sealed(), _UNMAPPED if rank == failed else _GARBAGE) for rank in range(2)))
    _assert_snapshot(made, f"no rank still holds rank {failed}'s weights")


def test_an_update_is_not_taken_from_replicas_that_disagree():
    sound = _sealed(3)
    corrupt = replace(sound, seal=replace(sound.seal, sums=_GARBAGE))
    made = _plan((replace(sound, seal=None), _UNMAPPED), (corrupt, _GARBAGE), (sound, _NEW))
    _assert_snapshot(made, "different results")


def test_only_the_block_that_changed_is_sent():
    made = _plan((_sealed(), (_NEW[0], 99)), (_sealed(), _NEW))
    assert _transfers(made, 0) == [(False, (1,))]


def test_two_ranks_that_each_lack_a_block_send_in_the_same_order():
    made = _plan((_sealed(), (_NEW[0], 99)), (_sealed(), (98, _NEW[1])))
    first, second = ([transfer.name for transfer in made.restores[rank].transfers] for rank in (0, 1))
    assert first == second
    assert len(set(first)) == 2


def test_a_second_attempt_refills_on_a_communicator_of_another_name():
    ranks = (_sealed(), _UNMAPPED), (_sealed(), _NEW)
    assert len({_plan(*ranks, epoch=epoch).restores[0].transfers[0].name for epoch in (1, 2)}) == 2


def test_both_ends_agree_on_the_few_transfers_whose_communicators_are_built_at_once():
    made = _plan((_sealed(4), _NEW), *[(_sealed(4), _UNMAPPED)] * 3)
    sent = [(each.name, each.is_early) for each in made.restores[0].transfers]
    assert [is_early for _, is_early in sent] == [True, True, False]
    assert [
        (each.name, each.is_early) for rank in (1, 2, 3) for each in made.restores[rank].transfers
    ] == sent


def test_one_healthy_rank_refills_two_lost_ones():
    made = _plan((_sealed(3), _UNMAPPED), (_sealed(3), _NEW), (_sealed(3), _UNMAPPED))
    assert _transfers(made, 1) == [(True, (0, 1))] * 2


@pytest.mark.parametrize("sums", [_UNMAPPED, _OLD])
def test_a_rank_that_failed_inside_the_update_takes_the_result_of_two_replicas(sums):
    made = _plan((_unsealed(3), sums), (_sealed(3), _NEW), (_sealed(3), _NEW))
    assert (made.source, made.restores[0].checksums) == ("peer", _NEW)


def test_the_result_of_one_replica_may_be_corrupt():
    _assert_snapshot(_plan((_unsealed(), _UNMAPPED), (_sealed(), _NEW)), "no second replica")


def test_an_update_that_changes_private_memory_is_not_skipped():
    made = _plan((_unsealed(), _UNMAPPED), (_sealed(skippable=False), _NEW))
    _assert_snapshot(made, "rank 0 failed inside an optimizer step that no replica has finished")


@pytest.mark.parametrize(("mine", "theirs"), [(1, 2), (None, None)])
def test_an_update_is_not_skipped_unless_it_is_known_to_read_the_same(mine, theirs):
    made = _plan((replace(_unsealed(), inputs=mine), _UNMAPPED), (replace(_sealed(), inputs=theirs), _NEW))
    _assert_snapshot(made, "rank 0 failed inside an optimizer step that no replica has finished")


def test_replicas_that_agree_with_each_other_but_not_with_the_point_are_not_trusted():
    _assert_snapshot(_plan((_sealed(), _GARBAGE), (_sealed(), _GARBAGE)), "no rank still holds")


def test_losing_every_replica_goes_to_the_snapshot_and_keeps_the_points_store():
    made = _plan((_sealed(), _UNMAPPED), (_sealed(), _UNMAPPED))
    _assert_snapshot(made, "no rank still holds")
    assert [(r.point.step, r.kept_store) for r in made.restores.values()] == [(2, 1)] * 2


def test_a_fault_before_the_first_gate_replays_from_the_empty_device():
    made = _plan((RecoveryPoints(), ()), (RecoveryPoints(), ()))
    _assert_snapshot(made, "there is no just-in-time point")
    assert made.restores[0].point == Point()


def test_points_of_different_steps_are_not_mixed():
    made = _plan((replace(_sealed(), point=_point(4)), _NEW), (_sealed(), _NEW))
    _assert_snapshot(made, "no just-in-time point in common")


def test_a_barred_point_is_not_used_however_good_it_looks():
    _assert_snapshot(_plan((_sealed(), _NEW), (_sealed(), _NEW), barred="it was doubted"), "it was doubted")


def test_a_communicator_that_one_member_has_ended_is_not_rebuilt():
    assert _plan((_sealed(), _NEW), (_sealed(), _NEW)).restores[1].communicators == {"world"}
    assert not _plan((_sealed(ended=True), _NEW), (_sealed(), _NEW)).restores[1].communicators


@pytest.mark.parametrize(
    ("snapshot", "why"), [(None, "there is no snapshot"), (_point(3), "the ranks have no snapshot in common")]
)
def test_with_no_source_left_both_reasons_are_given(snapshot, why):
    with pytest.raises(Impossible, match=f"no rank still holds .*, and {why}"):
        _plan((replace(_sealed(), snapshot=snapshot), _UNMAPPED), (_sealed(), _UNMAPPED))


def test_status_foresees_a_replica_before_during_and_after_the_update():
    for points in ((_sealed(), _sealed()), (_sealed(), _unsealed()), (_unsealed(), _unsealed())):
        assert all(has_replica(dict(enumerate(points)), (), lost) for lost in (0, 1))


def test_status_takes_another_shard_for_no_replica():
    other = replace(_sealed(), inputs=99, seal=Seal(_point(5), (_NEW[0], 77), True))
    assert not has_replica({0: _sealed(), 1: other}, (), 0)
    assert not has_replica({0: _unsealed(), 1: other}, (), 0)


def test_a_replica_that_has_stepped_alone_can_be_refilled_but_cannot_refill():
    points = {0: _sealed(), 1: _sealed()}
    assert has_replica(points, [1], 1)
    assert not has_replica(points, [1], 0)
