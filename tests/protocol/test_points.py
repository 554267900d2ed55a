"""Which cuts across ranks can be replayed from."""

from mulligan.protocol.gate import is_consistent
from mulligan.protocol.points import Count, is_behind


def _world(collectives: int, balance: int = 0) -> dict[str, Count]:
    return {"world": Count(2, collectives, balance)}


def test_ranks_that_have_issued_the_same_collectives_are_consistent():
    assert is_consistent([_world(5), _world(5)])


def test_ranks_with_no_communicators_are_consistent():
    assert is_consistent([{}, {}])


def test_a_collective_that_only_one_rank_has_issued_is_half_done():
    assert not is_consistent([_world(5), _world(6)])


def test_a_communicator_that_only_one_member_has_made_is_half_done():
    assert not is_consistent([_world(0), {}])


def test_a_send_without_its_receive_is_half_done():
    assert not is_consistent([_world(5, 77), _world(5)])


def test_a_send_and_its_receive_cancel_in_unsigned_arithmetic():
    assert is_consistent([_world(5, 77), _world(5, 2**64 - 77)])


def test_subgroups_need_only_agree_among_their_own_members():
    left, right = {"left": Count(2, 3, 0)}, {"right": Count(2, 9, 0)}
    assert is_consistent([left, left, right, right])
    assert not is_consistent([left, left, right, {"right": Count(2, 8, 0)}])


def test_a_rank_is_behind_only_on_a_communicator_that_it_shares():
    assert is_behind(_world(5), _world(6))
    assert not is_behind(_world(6), _world(5))
    assert not is_behind(_world(5), _world(5) | {"other": Count(2, 9, 0)})


def test_a_rank_is_behind_only_the_peer_that_awaits_its_send_or_receive():
    first, second, third = (
        {"world": Count(3, 0, 1, rank, exchanges)}
        for rank, exchanges in enumerate([(0, 2, 0), (1, 0, 4), (0, 4, 0)])
    )
    assert is_behind(second, first)
    assert not any((is_behind(first, second), is_behind(third, first), is_behind(third, second)))
