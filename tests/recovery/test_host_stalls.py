"""A rank that is stuck on its host is named, with its stacks. test_not_faults.py has one that times out."""

import os

import pytest

from tests.harness.cluster import Cluster, wait_for
from tests.harness.tiers import variation, variations


def check_stall(run):
    wait_for(lambda: run.events("host_stall") or run.cluster.has_reply(), "the warning")
    os.close(os.open(run.folder / "hold", os.O_WRONLY | os.O_NONBLOCK))
    wait_for(lambda: "went on after" in run.cluster.said(), "word of the stall's end")
    result = run.wait()
    assert result.succeeded and not result.named("fault"), str(result)
    (stall,), last = result.named("host_stall"), run.ranks - 1
    assert (stall["ranks"], stall["waiting"], stall["step"]) == ([last], list(range(last)), 4)
    trainer, worker = stall["stacks"]
    main, *other_threads = trainer["stack"].split("\nthread ")
    assert trainer["pids"] == [run.pids[last]] and "dataloader.py" in main
    assert any("in log_metrics" in each for each in other_threads)
    assert "in open_a_shard" in worker["stack"].splitlines()[1]
    assert f"rank {last} is stuck on its host in step 4" in result.said and "in open_a_shard" in result.said


@pytest.mark.parametrize(("ranks", "busy_seconds"), [(1, 0), *variations((2, 8))])
def test_a_deadlocked_loader_is_shown_once_and_a_busy_host_is_not(ranks, busy_seconds):
    with Cluster("--hang-timeout", "5", gpus=ranks) as cluster:
        check_stall(cluster.start("stuck_loader", busy_seconds, ranks=ranks, hold_after="step 5"))


@variation
def test_the_stacks_are_there_after_a_resume():
    with Cluster("--hang-timeout", "5", gpus=1) as cluster:
        run = cluster.start("stuck_loader", 0, ranks=1, hold_after="step 5")
        run.await_lines("step 3")
        cluster.client.suspend()
        cluster.process.wait()
        cluster.resume()
        check_stall(run)
