"""The parts of a cluster that have no I/O."""

import itertools
import random
from pathlib import Path

import pytest

from mulligan.checkpoints.store import name_of
from mulligan.coordinator.cluster import buddies
from mulligan.coordinator.cluster.wal import WriteAheadLog
from mulligan.protocol import connection_map
from mulligan.protocol.gate import NeedsCoordinator, Tally, add_up
from mulligan.protocol.routes import Endpoint, Part, Route


@pytest.mark.parametrize("count", range(2, 12))
def test_each_machine_keeps_one_copy_and_few_double_failures_lose_one(count):
    placed = buddies.place(count)
    assert sorted(placed) == list(range(count)) and all(buddy != own for own, buddy in enumerate(placed))
    fatal = [pair for pair in itertools.combinations(range(count), 2) if any(placed[n] in pair for n in pair)]
    assert len(fatal) == (count + 3) // 2 if count % 2 else len(fatal) == count // 2


def test_nodes_on_one_machine_are_not_each_others_buddies():
    machines = "aabbbc"
    assert all(machines[buddy] != own for own, buddy in zip(machines, buddies.choose(machines), strict=True))


@pytest.mark.parametrize("seed", range(20))
def test_any_tree_of_sums_opens_the_gate_only_if_all_ranks_agree(seed):
    def fold(parts):
        while len(parts) > 1:
            cut = chance.randint(2, len(parts))
            parts = chance.sample([add_up(parts[:cut]), *parts[cut:]], len(parts) - cut + 1)
        return parts[0]

    chance = random.Random(seed)
    size = chance.randint(3, 40)
    balances = [chance.getrandbits(64) for _ in range(size - 1)]
    ranks = [{"world": Tally(size, 1, (7,), each)} for each in (*balances, -sum(balances) % 2**64)]
    assert fold(ranks) == {}
    assert fold(ranks[1:])["world"].members == size - 1
    for wrong in (
        ranks[0]["world"]._replace(value=(8,)),
        ranks[0]["world"]._replace(balance=balances[0] ^ 1),
    ):
        with pytest.raises(NeedsCoordinator):
            fold([{"world": wrong}, *ranks[1:]])


def test_both_ends_of_a_connection_follow_a_node_to_its_new_network():
    route = Route(Endpoint("10.0.0.1", 29500), Endpoint("10.0.0.2", 40000))
    parts = [Part(seat, 2, "", Path(), (), (own,), ()) for seat, own in enumerate([route, route.reverse()])]
    first, second = connection_map.reroute(parts, [["127.0.0.1", "192.168.1.9", "10.0.0.9"], ["10.0.0.2"]])
    moved = Route(Endpoint("10.0.0.9", 29500), route.reverse().source)
    assert first == {route: moved} and second == {route.reverse(): moved.reverse()}


def test_a_successor_knows_one_holder_of_each_node_rank(tmp_path):
    first = WriteAheadLog(tmp_path / "journal", tmp_path / "copy")
    for identity, seat in [("a", 0), ("b", 1), ("spare", None), ("spare", 1)]:
        first.write("seated", identity=identity, seat=seat, retired=False)
    first.write("redirected", listeners=[("10.0.0.1", 29500, "10.0.0.9")])
    (tmp_path / "copy").write_text("damaged")
    second = WriteAheadLog(tmp_path / "journal", tmp_path / "copy")
    assert second.node_ranks == {"a": 0, "spare": 1}
    assert second.listeners == {Endpoint("10.0.0.1", 29500): "10.0.0.9"}


def test_a_successor_knows_which_checkpoint_the_buddies_lack(tmp_path):
    def successor():
        return WriteAheadLog(tmp_path / "journal", tmp_path / "copy")

    first = successor()
    first.write("begun")
    first.write("checkpoint", step=5, path=str(tmp_path / name_of(1)))
    first.write("checkpoint", step=9, path=str(tmp_path / name_of(2)))
    first.write("buddy_copies", step=5)
    assert (successor().uncopied, successor().steps) == (2, {1: 5, 2: 9})
    first.write("buddy_copies", step=9)
    assert successor().uncopied is None
    assert {entry["event"] for entry in successor().entries()} == {"checkpoint", "buddy_copies"}
