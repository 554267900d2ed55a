"""Loops as people write them. docs/guarantees.md has the same table of sources."""

import pytest

from tests.harness.cluster import Cluster, wait_for
from tests.harness.tiers import variations

BETWEEN_UPDATES = ["sticky:rank=1,step=3,phase=backward", "kill:rank=0,step=4,phase=forward"]
INSIDE_AN_UPDATE = "kill:rank=1,step=6,phase=optimizer"

# The script with its arguments, and its ranks. Inside an update, a result needs two replicas that agree.
LOOPS = [
    ("plain", 2),
    ("accumulation", 2),
    ("grad_scaler", 2),
    ("several_optimizers", 3),
    ("closure", 3),
    ("batch_norm", 2),
    ("metrics", 2),
    ("frozen_weights", 2),
    ("side_stream", 2),
    ("data_loader", 2),
    ("run_ahead", 2),
    ("pinned_batches", 2),
    ("fused_optimizer", 3),
    *variations(
        ("accumulation", 3),
        ("batch_norm", 3),
        ("frozen_weights", 3),
        ("read_before_step", 3),
        ("grad_scaler fused", 3),
        ("moving_average", 3),
        ("dependent_shapes", 3),
        ("checkpointing", 3),
        ("offloading", 3),
        ("uneven_memory", 3),
        ("out_of_memory", 3),
    ),
]


@pytest.fixture(scope="module")
def cluster():
    # With no copy budget, gradients and outputs are presumed dead, as they are in a large model.
    with Cluster("--copy-budget", "0") as cluster:
        yield cluster


def sources(result):
    return [entry["source"] for entry in result.recoveries]


@pytest.mark.parametrize(("command", "ranks"), LOOPS)
def test_a_loop_recovers_from_its_source(cluster, command, ranks):
    result = cluster.survives(*command.split(), ranks=ranks, faults=[*BETWEEN_UPDATES, INSIDE_AN_UPDATE])
    assert sources(result) == ["peer", "peer", "peer" if ranks > 2 else "memory"], str(result)
    assert all(entry["steps_replayed"] == 1 for entry in result.recoveries if entry["source"] == "peer")


def test_a_replay_from_a_snapshot_gives_back_the_fast_source(cluster):
    expected = cluster.clean("read_before_step")
    run = cluster.start(
        "read_before_step", faults=["kill:rank=1,step=4,phase=optimizer"], hold_after="step 5"
    )
    run.await_lines("step 5")
    wait_for(lambda: run.events("recovered"), "the first recovery")
    cluster.inject("kill:rank=0")
    wait_for(lambda: len(run.events("recovered")) == 2, "the second")
    result = run.wait()
    assert result.lines == expected and sources(result) == ["memory", "peer"], str(result)


def test_zero_needs_a_snapshot_once_a_peer_has_run_its_update(cluster):
    # A call that never comes is the step's last. Where the update begins, the peer may not have run its own.
    faults = [*BETWEEN_UPDATES, "kill:rank=1,step=5,call=100000", INSIDE_AN_UPDATE]
    result = cluster.survives("zero", "waits", faults=faults)
    assert sources(result)[:3] == ["peer", "peer", "memory"] and len(result.recoveries) == 4, str(result)
    assert "no rank still holds" in result.recoveries[2]["reason"]


def first_source(cluster, *command, steps):
    """For faults inside updates of rank 0, which has two replicas that agree."""
    faults = [f"kill:rank=0,step={step},phase=optimizer" for step in steps]
    result = cluster.survives(*command, ranks=3, faults=faults)
    return sources(result)[0]


@pytest.mark.parametrize("hook", ["average", "peak", "clamp"])
def test_an_update_that_does_more_than_its_replicas_is_not_skipped(cluster, hook):
    # A later update is not held, so that a replica may still have the weights from before it.
    assert first_source(cluster, "update_hooks", hook, steps=(4,) if hook == "clamp" else (1, 4)) == "memory"


@pytest.mark.parametrize("difference", ["scalar", "slice", "state"])
def test_an_update_with_other_arguments_is_not_skipped(cluster, difference):
    assert first_source(cluster, "unlike_updates", difference, steps=(4,)) == "memory"


def test_a_rank_whose_replica_does_more_has_it_as_a_source_between_updates(cluster):
    assert sources(cluster.survives("update_hooks", "average", faults=["kill:rank=1,step=6,call=2"])) == [
        "peer"
    ]


def test_weights_changed_outside_the_optimizer_fail_their_checksum(cluster):
    cluster.survives("changed_weights", faults=[*BETWEEN_UPDATES, INSIDE_AN_UPDATE])
    assert sources(cluster.survives_kill("changed_weights", "step 4", victims=[1])) == ["memory"]


def test_lbfgs_steps_many_times_inside_one(cluster):
    cluster.survives("closure", "lbfgs", faults=[*BETWEEN_UPDATES, INSIDE_AN_UPDATE])


def test_a_script_with_no_optimizer_replays_from_a_snapshot(cluster):
    result = cluster.survives("no_optimizer", faults=["sticky:rank=1,call=200", "kill:rank=0,call=500"])
    assert sources(result) == ["memory", "memory"]


def test_a_rank_that_has_run_out_of_data_gives_up_the_gate(cluster):
    # Rank 0 stops at step 5, and so keeps the weights that rank 1 can replay from. Nobody keeps them for it.
    result = cluster.survives(
        "uneven_inputs", faults=[BETWEEN_UPDATES[0], "sticky:rank=1,step=7,phase=backward"]
    )
    assert [(entry["source"], entry["steps_replayed"]) for entry in result.recoveries] == [
        ("peer", 1),
        ("peer", 3),
    ]
    result = cluster.survives_kill("uneven_inputs", "step 6", victims=[0], holders=1)
    assert sources(result) == ["memory"]


def test_memory_that_only_looked_dead_is_caught_by_the_scan(cluster):
    result = cluster.survives(
        "late_reader", faults=["kill:rank=1,step=3,phase=backward", "kill:rank=1,step=8,call=1"]
    )
    assert sources(result)[0] == "peer"
    assert sources(result)[-1] == "memory" and "presumed dead" in result.recoveries[-1]["reason"]


@pytest.mark.parametrize("case", ["view", "slice", "table"])
def test_a_gradient_within_the_scripts_reach_comes_from_a_snapshot_and_is_then_copied(cluster, case):
    faults = [f"kill:rank=1,step={step},phase=backward" for step in (5, 7)]
    result = cluster.survives("kept_memory", case, faults=faults)
    assert sources(result) == ["memory", "peer"], str(result)
    assert "presumed dead" in result.recoveries[0]["reason"]


def test_a_bucket_is_guarded_until_ddp_writes_it(cluster):
    result = cluster.survives("kept_memory", "graph", faults=["kill:rank=1,step=6,phase=backward"])
    assert sources(result) == ["memory"] and "presumed dead" in result.recoveries[0]["reason"], str(result)


@pytest.mark.parametrize("command", ["kept_memory scratch", "bucket_lookalike"])
def test_only_what_the_script_cannot_reach_is_scratch(cluster, command):
    result = cluster.survives(*command.split(), faults=["kill:rank=1,step=5,phase=backward"])
    assert sources(result) == ["peer"], str(result)


def test_an_update_with_other_inputs_is_not_taken_from_a_replica(cluster):
    result = cluster.survives("rank_local_update", ranks=3, faults=["kill:rank=1,step=4,phase=optimizer"])
    assert sources(result) == ["memory"]


def test_a_fault_that_another_thread_meets_first(cluster):
    cluster.survives("polling_thread", faults=[*BETWEEN_UPDATES, INSIDE_AN_UPDATE])


def test_a_job_that_fails_validation_is_told_so_and_protected_by_snapshots(cluster):
    run = cluster.start("reads_dead_memory", hold_after="step 3")
    run.await_lines("step 3")
    status = run.rank(1)
    clean = run.wait()
    assert (status["protection"], [entry["result"] for entry in clean.named("validated")]) == (
        "memory",
        ["failed"],
    )
    assert "validation failed" in status["protection_reason"]
    result = cluster.run("reads_dead_memory", faults=[BETWEEN_UPDATES[0]])
    assert result.lines == clean.lines and "nan" not in "".join(clean.lines)
    assert sources(result) == ["memory"]


@pytest.mark.parametrize("script", ["frozen_weights", *variations("plain", "fused_optimizer")])
def test_only_what_is_private_is_copied_each_step(cluster, script):
    run = cluster.start(script, hold_after="step 4")
    run.await_lines("step 4")
    status = run.rank(0)
    assert run.wait().succeeded
    # Beside cuBLASLt's workspace, where it has its own: the gradients alone are over 18,000 bytes.
    assert status["protection"] == "peer" and status["private_bytes"] % (1 << 20) < 4096
