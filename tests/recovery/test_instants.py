"""Faults at the instants that are hardest to survive. Hangs need a short timeout: see test_escalation.py."""

import os
import signal

import pytest

from tests.harness.cluster import Cluster, wait_for
from tests.harness.logs import channel_of
from tests.harness.tiers import variation, variations


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        yield cluster


def summary(result):
    return [
        (entry["fault"], entry["ranks"], entry["source"], entry["steps_replayed"])
        for entry in result.recoveries
    ]


@pytest.mark.parametrize(
    ("kind", "source"), [("sticky", "peer"), ("nccl", "own"), *variations(("kill", "peer"))]
)
def test_a_fault_in_each_phase_costs_one_step(cluster, kind, source):
    phases = ["forward", "backward", "collective", "optimizer"]
    faults = [f"{kind}:rank={turn % 3},step={3 + turn},phase={phase}" for turn, phase in enumerate(phases)]
    result = cluster.survives("plain", faults=faults, ranks=3)
    assert summary(result) == [(kind, [turn % 3], source, 1) for turn in range(4)]
    assert [entry["step"] for entry in result.recoveries] == [3, 4, 5, 6]


def test_a_job_whose_waits_spin_as_on_a_large_machine_recovers_too(cluster):
    expected, faults = cluster.clean("plain"), ["sticky:rank=1,step=3,phase=collective"]
    run = cluster.start("plain", faults=faults, environment={"MULLIGAN_SPIN": "1"}, hold_after="step 5")
    run.await_lines("step 5")
    for pid in run.pids:
        with channel_of(pid) as channel:
            assert channel.fields.spin
    result = run.wait()
    assert summary(result) == [("sticky", [1], "peer", 1)]
    assert result.succeeded and result.lines == expected, str(result)


def test_start_up_and_the_first_step_replay_from_the_empty_device(cluster):
    faults = ["kill:rank=1,call=1", "sticky:rank=0,call=8", "sticky:rank=1,step=0,phase=backward"]
    result = cluster.survives("plain", faults=faults)
    assert {(source, steps) for _, _, source, steps in summary(result)} == {("memory", 1)}


def test_the_first_update_makes_state_that_no_replica_can_vouch_for(cluster):
    cluster.survives("plain", faults=["kill:rank=1,step=0,phase=optimizer"])


@variation
def test_evaluation_and_saving(cluster):
    faults = [f"kill:rank=0,step=4,call={call}" for call in (20, 95, 110)]
    assert {source for _, _, source, _ in summary(cluster.survives("evaluation", faults=faults))} == {"peer"}


def test_a_rank_that_has_exited_still_refills_the_one_that_has_not(cluster):
    expected = cluster.clean("last_word")
    run = cluster.start("last_word", hold_after="rank 0 has left")
    run.await_lines("rank 0 has left", 1)
    wait_for(lambda: not os.path.exists(f"/proc/{run.pids[0]}"), "rank 0 to exit")
    os.kill(run.rank(1)["proxy_pid"], signal.SIGKILL)
    result = run.wait()
    assert result.lines == expected and summary(result) == [("kill", [1], "peer", 1)], str(result)


@pytest.mark.parametrize("second", ["sticky:rank=2", *variations("kill:rank=1", "nccl:rank=0")])
def test_a_fault_during_a_recovery_starts_it_again(cluster, second):
    result = cluster.survives(
        "plain", faults=["kill:rank=1,step=4,phase=backward", f"{second},phase=recovery"], ranks=3
    )
    assert [(source, steps) for _, _, source, steps in summary(result)] == [("peer", 1)]


def test_two_ranks_at_once_share_the_third(cluster):
    """In mid-step, because with three replicas a loss that is read after an update may overtake its seal."""
    result = cluster.survives_kill("read_before_step", "step 4", victims=[0, 2], ranks=3)
    assert {source for _, _, source, _ in summary(result)} == {"peer"}, str(result)


@pytest.mark.parametrize("kind", ["kill", *variations("sticky", "nccl")])
def test_a_fault_during_validation(cluster, kind):
    result = cluster.survives("plain", faults=[f"{kind}:rank=1,phase=validation"])
    assert summary(result) == [(kind, [1], "own" if kind == "nccl" else "peer", 1)]


def test_a_network_error_that_nobody_injected(cluster):
    expected = cluster.clean("plain")
    run = cluster.start("plain", hold_after="step 3")
    run.await_lines("step 3")
    cluster.sabotage("network", 1)
    result = run.wait()
    assert result.lines == expected and [entry["source"] for entry in result.recoveries] == ["own"], str(
        result
    )


def test_one_gpu_recovers_from_its_snapshot(cluster):
    result = cluster.survives(
        "plain", faults=["sticky:step=5,phase=backward", "kill:step=6,phase=optimizer"], ranks=1
    )
    assert [source for _, _, source, _ in summary(result)] == ["memory", "memory"]


def test_every_collective_and_splits_are_replayed(cluster):
    faults = [
        f"kill:rank={step % 4},step={step},call={call}"
        for step, call in ((0, 60), (2, 90), (3, 500), (4, 150))
    ]
    cluster.survives("collectives", faults=[*faults, "nccl:rank=2,step=6,phase=collective"], ranks=4)
