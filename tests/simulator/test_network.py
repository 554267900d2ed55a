"""NCCL between two machines on this host, over loopback."""

import contextlib
import hmac
import os
import random
import socket
from pathlib import Path

import pytest

from mulligan_sim import protocol

from ..harness.tiers import variation
from .ranks import REMOTE_ERROR, SYSTEM_ERROR, Machine, Rank, form, on_all
from .test_machine import members

OPERATIONS = [
    ("ncclAllReduce", 300_001),
    ("ncclReduce", 64, 0, 1),
    ("ncclBroadcast", 64, 2),
    ("ncclBroadcast", 64, 0),
    ("ncclAllGather", 64),
    ("ncclReduceScatter", 64, 4),
    ("ncclAlltoAll", 64),
    ("ncclGather", 64, 1),
    ("ncclScatter", 64, 2),
    ("ring", 64),
]


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        made = (Machine(tmp_path_factory.mktemp("sim"), MULLIGAN_SIM_PLACEMENT="1") for _ in range(2))
        yield [stack.enter_context(each) for each in made]


@pytest.fixture
def on(machines):
    """Starts a rank on each of the machines with these numbers."""
    with contextlib.ExitStack() as stack:
        yield lambda *numbers: [stack.enter_context(Rank(machines[n])) for n in numbers]


def unpack(identity):
    return protocol.UniqueId.unpack(bytes.fromhex(identity))


def test_two_machines_give_the_bits_of_one(on):
    def results(ranks, devices):
        form(ranks, devices)
        found = [on_all(ranks, "run", *operation) for operation in OPERATIONS]
        for rank, color, key in zip(ranks, (4, -1, 4), (1, 0, 0), strict=True):
            rank.send("split", color, key)
        assert [rank.read() for rank in ranks] == [1, None, 0]
        return [*found, on_all(ranks[::2], "run")]

    expected = results(on(0, 0, 0), (0, 1, 2))
    assert all(len(digest) == 64 for each in expected for digest in each)
    assert results(on(0, 1, 1), (0, 0, 1)) == expected


@variation
def test_an_id_works_once_and_dies_with_its_maker(on):
    maker, guest = on(0, 1)
    guest("join", form([maker, guest]), 0, 1)
    assert guest("settle") == SYSTEM_ERROR
    identity = maker("make_id", "lo")
    maker.close()
    guest("join", identity, 1, 2)
    assert guest("settle") in (SYSTEM_ERROR, REMOTE_ERROR)


def test_the_gpus_of_two_machines_have_different_uuids(on):
    ranks = on(0, 1)
    assert len({uuid for device in range(3) for uuid in on_all(ranks, "uuid", device)}) == 6


@pytest.mark.parametrize("victim", [0, 1])
def test_a_dead_peer_is_an_error(on, victim):
    ranks = on(0, 1, 1)
    form(ranks)
    on_all(ranks, "run")
    ranks.pop(victim).close()
    assert on_all(ranks, "run") == [REMOTE_ERROR] * 2


@variation
@pytest.mark.parametrize("aborting", [0, 1])
def test_the_peer_of_an_aborting_rank_meets_every_fate(on, aborting):
    ranks, others, fates = on(0, 1), on(0, 1), set()
    form(others)
    for _ in range(200):
        form(ranks)
        on_all(ranks, "run")
        ranks[1 - aborting]("start")
        ranks[aborting]("abort")
        on_all(others, "run")  # time for the news to arrive
        fates.add(ranks[1 - aborting]("outcome"))
        ranks[1 - aborting]("abort")
        if len(fates) == 3:
            break
    assert fates == {None, "garbage", REMOTE_ERROR}


def test_the_interfaces_are_chosen_as_nccl_does(on):
    (rank,) = on(0)
    assert unpack(rank("make_id", "absent,l")).addresses == ["127.0.0.1"]
    assert rank("make_id", "=l") == SYSTEM_ERROR


def test_strangers_get_nothing_and_hold_nobody_up(on):
    ranks = on(0, 1)
    address = "127.0.0.1", unpack(ranks[0]("make_id", "lo")).port
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(socket.create_connection(address)).send(b"?")
        for size in (32, 4096):
            with socket.create_connection(address, 30) as stranger, contextlib.suppress(ConnectionError):
                stranger.sendall(bytes(size))
                assert stranger.recv(1) == b""
        form(ranks)
        assert len(set(on_all(ranks, "run"))) == 1


@variation
def test_nonsense_after_a_good_token_harms_no_other_communicator(on):
    ranks, dice = on(0, 1), random.Random(0)
    form(ranks)
    for _ in range(100):
        identity = unpack(ranks[0]("make_id", "lo"))
        requests = [(protocol.JOIN, 0, 1, *[0] * 9)] * dice.randrange(2)
        requests += [(dice.randrange(8), *dice.choices((-1, 0, 0, 1, 1, 2**62), k=11)) for _ in range(4)]
        with socket.create_connection(("127.0.0.1", identity.port), 30) as link:
            link.sendall(hmac.digest(identity.token, b"guest", "sha256"))
            assert link.recv(32)
            link.sendall(b"".join(protocol.REQUEST.pack(*request) for request in requests))
    assert len(set(on_all(ranks, "run"))) == 1


def test_a_machine_opens_no_port_unless_told(simulated, run_job):
    run_job("nccl.py", "print_a_unique_id")
    sockets = {line.split()[9] for line in Path("/proc/net/tcp").read_text().splitlines()}
    for pid in members(simulated.process_group):
        with contextlib.suppress(FileNotFoundError):
            files = {os.readlink(file) for file in Path(f"/proc/{pid}/fd").iterdir()}
            assert not files & {f"socket:[{inode}]" for inode in sockets}
