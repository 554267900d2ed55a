"""Hangs, and faults that a recovery does not cure: communicators, proxies, another GPU, and last a save."""

import os
import signal

import pytest

from tests.harness.cluster import Cluster, wait_for
from tests.harness.tiers import variation, variations
from tests.recovery.test_instants import summary


@pytest.fixture(scope="module")
def cluster():
    """The pauses of one escalation add up to four times the hang timeout."""
    with Cluster("--hang-timeout", "3", gpus=3, environment={"MULLIGAN_SIM_PLACEMENT": "0"}) as cluster:
        yield cluster


def held(cluster, ranks=2, **environment):
    expected = cluster.clean("plain", ranks=ranks)
    run = cluster.start("plain", ranks=ranks, hold_after="step 3", environment=environment)
    run.await_lines("step 3")
    return run, expected


def release(run):
    os.close(os.open(run.folder / "hold", os.O_WRONLY))


def remedies(result):
    return [(entry["fault"], entry["remedy"], entry["ranks"]) for entry in result.named("escalated")]


def test_a_network_error_that_sticks_to_a_process_gets_it_a_new_proxy(cluster):
    run, expected = held(cluster)
    cluster.sabotage("nic", 1)
    result = run.wait()
    assert result.succeeded and result.lines == expected, str(result)
    assert remedies(result) == [("nccl", "proxy", [1])], str(result)
    assert summary(result) == [("nccl", [1], "peer", 1)], str(result)
    assert "fatal event" in result.named("fault")[-1]["detail"] and not result.named("bad_gpu")


def test_a_network_that_is_down_for_a_while_is_waited_for(cluster):
    run, expected = held(cluster)
    cluster.sabotage("cable", 0)
    release(run)
    wait_for(lambda: len(run.events("escalated")) >= 4, "the fault to return")
    cluster.sabotage("repair", 0)
    result = run.wait()
    assert result.succeeded and result.lines == expected and len(result.recoveries) == 1, str(result)
    pauses = [entry["pause"] for entry in result.named("escalated")]
    assert pauses[:4] == [0.025, 0.05, 0.1, 0.2] and remedies(result)[3] == ("nccl", "node_proxies", [0, 1])
    assert result.recoveries[0]["steps_replayed"] == 1 and not result.named("bad_gpu"), str(result)


def test_a_sharded_rank_keeps_its_weights_when_it_gets_a_new_proxy(cluster):
    expected = cluster.clean("fsdp2")
    run = cluster.start("fsdp2", hold_after="step 4")
    run.await_lines("step 4")
    cluster.sabotage("nic", 1)
    result = run.wait()
    assert result.succeeded and result.lines == expected, str(result)
    assert remedies(result) == [("nccl", "proxy", [1])] and result.recoveries[0]["steps_replayed"] == 1


@variation
def test_the_last_source_is_not_given_up_for_a_new_proxy():
    flags = "--hang-timeout=3", "--snapshot-memory=1M", "--snapshot-disk=0", "--log-budget=16M"
    with Cluster(*flags, gpus=2) as cluster:
        expected = cluster.clean("large_upload", 32)
        run = cluster.start("large_upload", 32, hold_after="step 3")
        run.await_lines("step 3")
        cluster.sabotage("cable", 0)
        release(run)
        wait_for(lambda: len(run.events("escalated")) >= 4, "the fault to return")
        cluster.sabotage("repair", 0)
        result = run.wait()
    assert result.succeeded and result.lines == expected, str(result)
    assert remedies(result)[3][1] == "communicators" and result.recoveries[0]["source"] == "peer"


def test_what_nccl_says_in_a_replay_is_shown(cluster):
    """From the empty device, the replay itself is the first to use the network."""
    run = cluster.start("late_first_step", hold_after="ready", environment={"NCCL_DEBUG": "WARN"})
    run.await_lines("ready")
    cluster.printed.clear()
    cluster.sabotage("nic", 1)
    result = run.wait()
    assert result.succeeded and len(result.named("fault")) == 2, str(result)
    assert sum("NCCL WARN" in line and "fatal event" in line for line in cluster.printed) == 2


@pytest.mark.parametrize("how", ["no-driver", *variations("no-context")])
def test_a_driver_that_needs_time_after_a_fault_is_waited_for_and_strikes_once(how):
    with Cluster("--hang-timeout", "6", gpus=2) as cluster:
        run, expected = held(cluster)
        cluster.sabotage(how, 1)
        os.kill(run.rank(1)["proxy_pid"], signal.SIGKILL)
        wait_for(lambda: len(run.events("escalated")) >= 4, "four proxies to fail")
        cluster.sabotage("repair", 1)
        result = run.wait()
    assert result.succeeded and result.lines == expected, str(result)
    assert summary(result) == [("kill", [1], "peer", 1)] and not result.named("bad_gpu"), str(result)


def test_a_driver_that_never_starts_stops_the_job_with_its_error_and_blames_no_gpu(cluster):
    cluster.clean("plain")
    cluster.sabotage("no-driver", 0)
    result = cluster.run("plain")
    assert result.codes is None and "the CUDA driver does not start (cuInit" in result.said, str(result)
    assert not any(result.named(event) for event in ("fault", "bad_gpu", "suspended")), str(result)


@variation
def test_a_gpu_that_opens_no_context_is_left_for_a_spare():
    with Cluster("--hang-timeout", "3", "--spare-gpus", "1", gpus=2) as cluster:
        run, expected = held(cluster)
        cluster.sabotage("no-context", 1)
        os.kill(run.rank(1)["proxy_pid"], signal.SIGKILL)
        result = run.wait()
    assert result.succeeded and result.lines == expected, str(result)
    assert [(entry["retired"], entry["gpu"]) for entry in result.named("moved")] == [(1, 2)]


@pytest.mark.parametrize("kind", ["sticky", *variations("hang")])
def test_two_faults_in_one_step_are_not_the_scripts(cluster, kind):
    result = cluster.survives("plain", faults=[f"{kind}:rank=1,step=4,call={call}" for call in (10, 30)])
    assert [entry["fault"] for entry in result.named("fault")] == [kind, kind], str(result)
    assert "the script's" not in result.said


@variation
def test_a_gpu_that_keeps_hanging_is_left_for_a_spare():
    with Cluster("--hang-timeout", "2", "--spare-gpus", "1", gpus=1) as cluster:
        result = cluster.survives(
            "plain", faults=[f"hang:step=4,call={call}" for call in (10, 20, 30)], ranks=1
        )
    assert [entry["gpu"] for entry in result.named("moved")] == [1] and not result.named("script_stall")


@variation
def test_one_outage_is_one_recovery():
    with Cluster("--hang-timeout", "6", "--max-recoveries", "1", gpus=2) as cluster:
        run, expected = held(cluster)
        cluster.sabotage("nic", 1)
        result = run.wait()
    assert result.succeeded and result.lines == expected and len(result.named("fault")) == 2, str(result)


def test_an_injected_fault_is_known_by_its_error_alone(cluster):
    result = cluster.survives("plain", faults=["sticky:rank=1,step=4,phase=backward", "kill:rank=0,step=6"])
    first, second = (entry["detail"] for entry in result.named("fault"))
    assert "illegal memory access" in first and second == "its proxy died"


def test_a_hang_is_blamed_on_its_rank(cluster):
    result = cluster.survives("plain", faults=["hang:rank=1,step=4,phase=backward"])
    assert summary(result) == [("hang", [1], "peer", 1)]
    assert result.named("stalled")[0]["time"] < result.named("fault")[0]["time"]


def test_a_recovery_that_outlasts_the_groups_timeout_does_not_end_the_job(cluster):
    result = cluster.survives("short_timeout", faults=["hang:rank=0,step=5,phase=collective"])
    assert result.recoveries[0]["time"] - result.named("injected")[0]["time"] > 2


@variation
def test_a_stopped_proxy_is_a_hang(cluster):
    expected = cluster.clean("plain")
    run = cluster.start("plain", hold_after="step 3")
    run.await_lines("step 3")
    os.kill(run.rank(0)["proxy_pid"], signal.SIGSTOP)
    result = run.wait()
    assert result.lines == expected and summary(result) == [("hang", [0], "peer", 1)], str(result)


@variation
def test_a_hang_during_a_recovery_starts_it_again(cluster):
    faults = ["kill:rank=1,step=4,phase=backward", "hang:rank=1,phase=recovery"]
    result = cluster.survives("plain", faults=faults, ranks=3)
    assert [(source, steps) for _, _, source, steps in summary(result)] == [("peer", 1)]


def test_an_abort_that_hangs_costs_that_rank_its_context(cluster):
    expected = cluster.clean("plain", ranks=3)
    run = cluster.start("plain", ranks=3, hold_after="step 3")
    run.await_lines("step 3")
    cluster.sabotage("abort-hangs", 2)
    cluster.inject("kill:rank=0")
    wait_for(lambda: run.events("recovered"), "the recovery")
    cluster.sabotage("repair", 2)
    result = run.wait()
    assert result.lines == expected and summary(result) == [("kill", [0, 2], "peer", 1)], str(result)


def test_an_abort_that_waits_for_a_hung_neighbour_costs_only_the_neighbour_its_context(cluster):
    run, expected = held(cluster, ranks=3, NCCL_CUMEM_HOST_ENABLE="0")
    os.kill(run.rank(2)["proxy_pid"], signal.SIGSTOP)
    result = run.wait()
    assert result.lines == expected and summary(result) == [("hang", [2], "peer", 1)], str(result)


@pytest.mark.parametrize("calls", ["messages", *variations("collectives")])
def test_a_replay_finds_its_communicators_as_warm_as_they_were(cluster, calls):
    result = cluster.survives("warm_connections", calls, faults=["kill:rank=1,step=5,phase=backward"])
    assert len(result.named("fault")) == 1 and not result.named("stalled"), str(result)
