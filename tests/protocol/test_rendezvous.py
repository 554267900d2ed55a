"""How the members of a communicator find each other."""

from mulligan.coordinator.rendezvous import Rendezvous
from mulligan.protocol.messages import Join, Joined


def _split(*choices: tuple[int, int]) -> dict[int, Joined]:
    """Trainer n is rank n of the parent, and gives the nth color and key."""
    rendezvous = Rendezvous()
    return [rendezvous.join(n, Join("p", n, len(choices), split=each)) for n, each in enumerate(choices)][-1]


def test_all_get_rank_zeros_id_once_the_last_has_come():
    rendezvous = Rendezvous()
    assert rendezvous.join(7, Join("world", 2, 3)) == {}
    assert rendezvous.join(9, Join("world", 0, 3, b"id")) == {}
    assert rendezvous.join(8, Join("world", 1, 3)) == {
        trainer: Joined("world", rank, 3, b"id") for trainer, rank in {9: 0, 8: 1, 7: 2}.items()
    }


def test_a_rebuild_never_reuses_the_old_id():
    rendezvous = Rendezvous()
    for unique_id in (b"old", b"new"):
        assert rendezvous.join(2, Join("world", 1, 2)) == {}
        assert rendezvous.join(1, Join("world", 0, 2, unique_id))[2].unique_id == unique_id


def test_the_id_of_a_proxy_that_died_while_waiting_is_not_handed_out():
    rendezvous = Rendezvous()
    rendezvous.join(1, Join("world", 0, 2, b"dead"))
    rendezvous.withdraw([1, 2])
    assert rendezvous.join(2, Join("world", 1, 2)) == {}
    assert rendezvous.join(1, Join("world", 0, 2, b"alive"))[2].unique_id == b"alive"


def test_a_freeze_of_one_group_leaves_another_waiting():
    rendezvous = Rendezvous()
    rendezvous.join(1, Join("left", 0, 2, b"left"))
    rendezvous.join(3, Join("right", 0, 2, b"right"))
    rendezvous.withdraw([1, 2])
    assert rendezvous.join(4, Join("right", 1, 2)).keys() == {3, 4}


def test_a_split_orders_by_key_and_then_by_rank_in_the_parent():
    joined = _split((0, 5), (0, 1), (0, 5))
    assert [joined[trainer].rank for trainer in range(3)] == [1, 0, 2]


def test_each_color_of_a_split_is_a_communicator_of_its_own():
    joined = _split((0, 0), (1, 0), (0, 0))
    assert [joined[trainer].size for trainer in range(3)] == [2, 1, 2]
    assert joined[0].name == joined[2].name != joined[1].name


def test_a_rank_with_no_color_is_answered_but_left_out():
    joined = _split((0, 0), (-1, 0), (0, 0))
    assert [joined[trainer].size for trainer in range(3)] == [2, 0, 2]
