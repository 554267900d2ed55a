"""Other processes of a job that use its GPUs are protected, and are no ranks."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from mulligan.job import journal
from tests.harness.cluster import MULLIGAN, Cluster, script_path, wait_for
from tests.harness.shell import Shell
from tests.harness.tiers import variation, variations


@pytest.fixture
def cluster():
    with Cluster("--max-recoveries", "3", gpus=2) as cluster:
        yield cluster


def test_one_error_of_a_gpu_is_one_fault_however_many_contexts_it_breaks(cluster):
    expected = cluster.clean("helpers")
    run = cluster.start("helpers", faults=["kill:rank=1,step=2"], hold_after="step 4")
    run.await_lines("step 4")
    wait_for(lambda: len(cluster.client.status()["helpers"]) == 4, "the first workers to go")
    status = cluster.client.status()
    assert [(rank["rank"], rank["trainer_pid"]) for rank in status["ranks"]] == list(enumerate(run.pids))
    assert {(each["rank"], each["gpu"], each["protection"]) for each in status["helpers"]} == {
        (0, 0, "memory"),
        (1, 1, "memory"),
    }
    for errors in (1, 2):  # three would retire the GPU
        before = proxies_on(cluster, 1)
        os.kill(idle := before[-1], signal.SIGSTOP)  # so that it notices only after the recovery
        cluster.sabotage("ecc", 1)
        wait_for(lambda: len(run.events("recovered")) > errors, "the recovery")  # noqa: B023
        os.kill(idle, signal.SIGCONT)
        wait_for(lambda: not {*before} & {*proxies_on(cluster, 1)}, "new contexts")  # noqa: B023
        wait_for(lambda: cluster.client.status()["state"] == "running", "the idle helper's recovery")
    result = run.wait()
    assert result.succeeded and result.lines == expected, str(result)
    assert [(each["ranks"], each["step"]) for each in result.named("injected")] == [([1], 2)]
    assert [each["fault"] for each in result.named("fault")] == ["kill", "sticky", "sticky"], str(result)
    told = [
        (each["ranks"], each["step"], each["source"], each["steps_replayed"]) for each in result.recoveries
    ]
    assert told == [([1], 2, "peer", 1), ([1], 5, "peer", 1), ([1], 5, "peer", 1)], str(result)
    assert not result.recoveries[0]["helpers"] and not any(
        each["retired"] for each in result.named("bad_gpu")
    )
    assert all(each["ranks"] == [0, 1] for each in result.named("validated") + result.named("first_snapshot"))


def proxies_on(cluster, gpu):
    status = cluster.client.status()
    return [each["proxy_pid"] for each in status["ranks"] + status["helpers"] if each["gpu"] == gpu]


@pytest.mark.parametrize("ranks", [1, *variations(2)])
def test_a_checkpoint_holds_the_helpers_and_has_the_step_and_the_weights_of_the_ranks(ranks):
    with Cluster(gpus=ranks) as cluster:
        expected = cluster.clean("helpers", ranks=ranks)
        run = cluster.start("helpers", ranks=ranks, hold_after="step 1")
        run.await_lines("step 1")
        assert cluster.client.checkpoint()["step"] == 2
        cluster.inject("trainer:step=4")  # by when the workers of the checkpoint have gone
        result = run.wait()
        assert result.succeeded and result.lines == expected, str(result)
        assert [(each["ranks"], each["source"]) for each in result.recoveries] == [([0], "disk")]
        export = MULLIGAN, "export", "--job-dir", cluster.job_dir, "-o", run.folder / "exported.pt"
        subprocess.run(export, check=True)
        exported = torch.load(run.folder / "exported.pt")["model"]
        torch.testing.assert_close(exported, torch.load(run.folder / "own-2.pt", "cpu"), rtol=0, atol=0)
        cluster.stop()
        (finished,) = (each for each in cluster.events() if each["event"] == "finished")
        assert finished["steps"] == 6 and [each["rank"] for each in finished["ranks"]] == list(range(ranks))


@variation
@pytest.mark.parametrize("flags", [("--spare-gpus", "1"), ("--share-gpus",)])
def test_helpers_leave_a_lost_gpu_with_their_rank(flags):
    with Cluster(*flags, gpus=2) as cluster:
        result = cluster.survives("helpers", faults=["lost:rank=1,step=2"])
    for event in ("fault", "moved", "recovered"):
        assert [each["ranks"] for each in result.named(event)] == [[1]], str(result)


@variation
def test_periodic_checkpoints_count_the_ranks_steps_while_workers_come_and_go():
    with Cluster("--checkpoint-every", "3", gpus=1) as cluster:
        run = cluster.start("helpers", ranks=1, hold_after="step 4")
        wait_for(lambda: run.events("checkpoint") or run.events("checkpoint_failed"), "the checkpoint")
        assert [(each["step"], each["device_only"]) for each in run.events("checkpoint")] == [(3, False)]


@variation
def test_a_lost_gpu_with_no_spare_suspends_the_helpers_too():
    with Cluster(gpus=2) as cluster:
        expected = cluster.clean("helpers")
        run = cluster.start("helpers", faults=["lost:rank=1,step=4,phase=backward"])
        assert [each["step"] for each in run.wait().named("suspended")] == [4]
        cluster.resume("--sim-gpus", 3)
        result = run.wait()
        assert result.succeeded and result.lines == expected, str(result)


@variation
@pytest.mark.parametrize("words", [(), ("itself",)])
def test_ranks_whose_parent_uses_a_gpu_are_ranks(tmp_path, words):
    shell = Shell(tmp_path)
    flags = (
        "--sim-gpus",
        2,
        "--job-dir",
        "job",
        "--inject",
        "kill:rank=0,step=3",
        "--inject",
        "kill:rank=1,step=5",
    )
    job = shell.call("run", *flags, "--", sys.executable, script_path("launching_parent"), *words)
    assert job.returncode == 0, job.stderr
    events = journal.read(tmp_path / "job/journal.jsonl")
    told = [(each["ranks"], each["step"], each["source"]) for each in events if each["event"] == "recovered"]
    assert told == [([0], 3, "peer"), ([1], 5, "peer")]
    assert events[-1]["steps"] == 8 and [each["rank"] for each in events[-1]["ranks"]] == [0, 1]
