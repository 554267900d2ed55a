"""What counts as odd in the ranks' checksums and timings."""

from mulligan.coordinator.sdc import checksum_history
from mulligan.coordinator.sdc.checksum_history import ChecksumHistory
from mulligan.coordinator.steps import stragglers
from mulligan.protocol.messages import ChecksumReport


def after(*checksums, step=1):
    return {rank: ChecksumReport(step, after=checksum) for rank, checksum in enumerate(checksums)}


def trained(*checksums):
    known = ChecksumHistory()
    assert known.examine(after(*checksums, step=0)) is None
    return known


def written(*blocks):
    return {rank: ChecksumReport(1, each, before=rank) for rank, each in enumerate(blocks)}


def test_the_odd_replica_out_is_named_only_by_a_majority():
    assert trained(1, 1, 1).examine(after(2, 3, 2)).suspects == (1,)
    split = trained(1, 1).examine(after(2, 3))
    assert (split.ranks, split.suspects) == ((0, 1), ())


def test_only_ranks_that_were_equal_are_compared():
    assert trained(1, 2, 1, 2).examine(after(3, 4, 3, 4)) is None
    assert trained(1, 2, 1, 2).examine(after(3, 4, 3, 5)).ranks == (1, 3)


def test_a_write_that_no_fault_would_make_is_the_scripts():
    assert trained(1, 2).examine(written((3,), (3,))) is None
    assert trained(1, 2).examine(written((0, 1, 2, 3, 4), ())) is None
    found = trained(1, 2).examine(written((3,), (3, 6)))
    assert (found.suspects, found.blocks) == ((1,), {6})


def test_a_write_that_a_replay_repeated_is_not_looked_into_again():
    known = trained(1, 2)
    found = known.examine(written((3,), ()))
    assert found.recurs({0: {}}) is None
    assert found.recurs({0: {1: ChecksumReport(1)}}) is False
    assert found.recurs({0: {1: ChecksumReport(1, (3,))}}) is True
    known.attribute_to_script(found)
    assert known.examine(written((3,), ())) is None
    assert known.examine(written((3, 4), ())).blocks == {4}


def test_a_change_that_no_call_explains_is_odd_however_large_and_whatever_came_before():
    known, blocks = trained(1, 2), (0, 1, 2, 3, 4)
    known.attribute_to_script(known.examine(written((3,), ())))
    assert known.examine({0: ChecksumReport(1, (3,), unexplained=(3,))}).blocks == {3}
    assert known.examine(
        {0: ChecksumReport(1, blocks), 1: ChecksumReport(1, blocks, unexplained=(2,))}
    ).blocks == {2}
    for _ in range(4):
        found = known.examine({0: ChecksumReport(1, blocks, unexplained=blocks)})
        assert found.blocks == set(blocks)
        known.attribute_to_script(found)
    assert known.examine({0: ChecksumReport(1, blocks, unexplained=blocks)}) is None


def test_nothing_that_the_script_did_to_one_model_excuses_the_next():
    known = trained(1, 1)
    known.attribute_to_script(known.examine(written((3,), ())))
    assert known.examine({rank: ChecksumReport(1, after=5, is_new_model=True) for rank in (0, 1)}) is None
    assert known.examine({0: ChecksumReport(2, (3,))}).blocks == {3}
    assert known.examine(after(6, 7, step=2)).kind == "split"


def test_replicas_that_have_long_been_equal_again_are_compared_again():
    known = trained(1, 1)
    for steps in (4, 16):
        known.attribute_to_script(known.examine(after(2, 3)))
        for equal_steps in (steps - 1, steps):
            assert known.examine(after(4, 5)) is None
            assert not any(known.examine(after(6, 6)) for _ in range(equal_steps))
    assert known.examine(after(7, 8)).kind == "split"


def test_the_culprit_is_the_rank_that_differed_first():
    def run(*marks):
        return {rank: {1: mark} for rank, mark in enumerate(marks)}

    true = run(ChecksumReport(1, (), 1, 2, 3), ChecksumReport(1, (), 1, 2, 4))
    assert checksum_history.culprits(
        run(ChecksumReport(1, (), 1, 9, 3), ChecksumReport(1, (), 1, 9, 8)), true
    ) == (1,)
    assert (
        checksum_history.culprits(run(ChecksumReport(1, (), 1, 9, 3), ChecksumReport(1, (), 1, 9, 4)), true)
        == ()
    )
    assert checksum_history.culprits(run(ChecksumReport(1, (), 1, 9, 7), ChecksumReport(1)), true) == ()


def test_slowness_is_judged_by_the_work_that_takes_the_time():
    usual = dict.fromkeys(range(0, 40, 2), 0.01) | {100: 5.0, 102: 4.0}
    noisy = usual | dict.fromkeys(range(0, 40, 2), 0.1) | {200: 50.0}
    slow = usual | {100: 15.0, 102: 12.0}
    assert stragglers.slowness({0: usual, 1: noisy, 2: slow}) == {0: 1, 1: 1, 2: 3}
    assert stragglers.slowness({0: usual, 1: {100: 50.0}}) == {}


def test_a_time_that_may_hold_a_wait_for_the_host_accuses_nobody_and_excuses_nobody():
    def times(milliseconds, is_exact):
        return dict.fromkeys(range(not is_exact, 20, 2), milliseconds)

    assert stragglers.slowness({0: times(1, True), 1: times(90, False)}) == {0: 1}
    assert stragglers.slowness({0: times(1, True), 1: times(90, False), 2: times(4, True)}) == {0: 1, 2: 4}
    assert stragglers.slowness({0: times(2, False), 1: times(4, True)}) == {1: 2}
