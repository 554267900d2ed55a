"""Which communicators a recovery builds again, and in what order."""

import os
import signal
from collections import Counter

import pytest

from mulligan_sim.machine import recorded_communicators, recorded_environments
from tests.harness.cluster import Cluster, wait_for
from tests.harness.tiers import variation


@pytest.fixture(scope="module")
def cluster():
    with Cluster("--hang-timeout", "12", gpus=4, environment={"STEPS": "5"}) as cluster:
        yield cluster


def held(cluster, *words):
    expected = cluster.clean("groups", ranks=4)
    run = cluster.start("groups", *words, ranks=4, hold_after="step 3")
    run.await_lines("step 3")
    return run, expected


def kill(cluster, run, rank):
    """Returns what each rank has built in the recovery."""
    folder, count = cluster.job_dir / "simulator", len(run.events("recovered"))
    before = len(recorded_communicators(folder))
    os.kill(run.rank(rank)["proxy_pid"], signal.SIGKILL)
    wait_for(lambda: len(run.events("recovered")) > count, "the recovery")
    ranks = {run.rank(each)["proxy_pid"]: each for each in range(4)}
    built = recorded_communicators(folder)[before:]
    return Counter(
        (ranks[each.pid], each.config.get("commName")) for each in built if "commName" in each.config
    )


def everyone(name, *ranks):
    return Counter((rank, name) for rank in ranks)


def test_only_those_that_lost_a_member_or_are_half_way_through_a_call_are_built_again(cluster):
    run, expected = held(cluster, "uneven")
    # Rank 0 has begun a collective of its row, and rank 1 has not. Their columns are at rest.
    assert kill(cluster, run, 3) == everyone("column", 1, 3) + everyone("row", 0, 1, 2, 3)
    assert kill(cluster, run, 0) == everyone("column", 0, 2) + everyone("row", 0, 1)
    newest = run.rank(0)["proxy_pid"]
    made = [each for each in recorded_environments(cluster.job_dir / "simulator") if each.pid == newest]
    has_it = ["NCCL_COLLNET_ENABLE" in each.variables for each in made if each.made == "communicator"]
    assert has_it == [True, False, False]  # the last is the refill's
    result = run.wait()
    assert result.succeeded and result.lines == expected, str(result)
    assert [entry["source"] for entry in result.recoveries] == ["peer", "peer"]


@variation
def test_a_rank_that_hangs_meanwhile_does_not_take_its_peers_with_it(cluster):
    run, expected = held(cluster)
    os.kill(run.rank(0)["proxy_pid"], signal.SIGSTOP)
    os.kill(run.rank(3)["proxy_pid"], signal.SIGKILL)
    wait_for(lambda: run.events("recovered"), "the recovery")
    result = run.wait()
    assert result.succeeded and result.lines == expected, str(result)
    assert [(entry["ranks"], entry["source"]) for entry in result.recoveries] == [([0, 3], "peer")]
