"""NCCL between hosts whose links are cut."""

import contextlib
import sys
import time
from pathlib import Path

import pytest

from ..harness import hosts
from ..harness.cluster import wait_for
from .ranks import REMOTE_ERROR, Machine, Process, Rank, form, on_all

pytestmark = pytest.mark.variation
PATIENCE = 4
EXAMPLE = Path(__file__).parents[2] / "examples" / "gpt.py"


@pytest.fixture
def three(tmp_path):
    """Three hosts, and a rank on each that has reduced once. The first made the id."""
    with hosts.network(3) as made, contextlib.ExitStack() as stack:
        variables = {"MULLIGAN_SIM_NETWORK_TIMEOUT": str(PATIENCE)}
        ranks = []
        for host in made:
            host.shell("hostname localhost")
            machine = stack.enter_context(Machine(tmp_path / host.name, host, **variables))
            ranks.append(stack.enter_context(Rank(machine)))
        form(ranks, (0, 0, 0), interfaces="")
        yield made, ranks, on_all(ranks, "run")


def test_a_cut_stalls_and_a_long_one_is_an_error(three):
    (_, host, _), ranks, expected = three
    host.cut()
    on_all(ranks, "start")
    until = time.monotonic() + 0.5
    while time.monotonic() < until:
        assert on_all(ranks, "outcome") == [None] * 3
    host.mend()
    assert on_all(ranks, "finish") == expected

    host.cut()
    assert on_all(ranks, "run") == [REMOTE_ERROR] * 3
    on_all(ranks, "abort")
    ranks[1]("join", ranks[0]("make_id"), 1, 2)
    assert ranks[1]("settle") == REMOTE_ERROR

    identity = ranks[0]("make_id")
    for number, rank in enumerate(ranks):
        rank("join", identity, number, 3)
    host.mend()
    assert on_all(ranks, "settle") == [0] * 3
    assert on_all(ranks, "run") == expected


def test_an_abort_does_not_wait_for_the_network(three):
    (_, host, _), ranks, _ = three
    host.cut()
    on_all(ranks, "start", "ncclAllReduce", 4_000_000)
    for rank in ranks[1], ranks[0]:
        began = time.monotonic()
        rank("abort")
        assert time.monotonic() - began < PATIENCE / 2


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_host_is_a_dead_peer(three, victim):
    made, ranks, _ = three
    made[victim].kill()
    del ranks[victim]
    assert on_all(ranks, "settle") == [0, 0]
    on_all(ranks, "start")
    wait_for(lambda: on_all(ranks, "outcome") == [REMOTE_ERROR] * 2, "the survivors to be told")
    on_all(ranks, "abort")
    form(ranks, interfaces="")
    assert len(set(on_all(ranks, "run"))) == 1


@pytest.mark.parametrize("options", [(), ("--shard", "2")])
def test_the_example_trains_on_two_hosts_as_on_one(tmp_path, options):
    def train(places, devices, port):
        jobs = []
        for rank, (machine, device) in enumerate(zip(places, devices, strict=True)):
            variables = {"RANK": rank, "LOCAL_RANK": device, "WORLD_SIZE": 2, "OMP_NUM_THREADS": 1}
            variables |= {"MASTER_ADDR": places[0].host.address, "MASTER_PORT": port}
            environment = machine.environment | {name: str(value) for name, value in variables.items()}
            command = sys.executable, EXAMPLE, "--steps", "3", *options
            jobs.append(stack.enter_context(Process(command, environment, machine.host)).process)
        assert [job.wait(180) for job in jobs] == [0, 0]
        return [job.stdout.read() for job in jobs]

    with hosts.network(2) as made, contextlib.ExitStack() as stack:
        first, second = (stack.enter_context(Machine(tmp_path / host.name, host)) for host in made)
        expected = train((first, first), (0, 1), 29500)
        assert "loss" in expected[0]
        assert train((first, second), (0, 0), 29501) == expected
