"""Parallel layouts. No flag says who is whose replica. tests/soak has many more variations."""

import re

import pytest

from tests.harness.cluster import GPT, Cluster, wait_for
from tests.harness.tiers import variation, variations

BETWEEN_UPDATES = "sticky:rank={},step=3,phase=backward"
INSIDE_AN_UPDATE = "kill:rank=0,step=4,phase=optimizer"
STEPS = {"STEPS": "5"}

LAYOUTS = [
    (1, "plain", "memory"),
    (2, "tensor_parallel bf16", "memory"),
    (4, "pipeline", "peer"),
    *variations(
        (2, "fsdp1 clip checkpoint", "memory"),
        (4, "fsdp1 hybrid original bf16 groups eager", "peer"),
        (4, "fsdp2 hybrid zero frozen", "peer"),
        (2, "pipeline 1f1b infer", "memory"),
        (4, "send_and_receive early", "memory"),
        (8, "pipeline tensor 1f1b", "peer"),
    ),
]


@pytest.fixture(scope="module")
def cluster():
    # With no copy budget, gradients and outputs are presumed dead, as they are in a large model.
    with Cluster("--copy-budget", "0", "--snapshot-every", "2", gpus=8, environment=STEPS) as cluster:
        yield cluster


def status_when_held(run, step, count=None):
    """A stage that reads nothing back prints its line before its GPU has got there."""
    run.await_lines(f"step {step}", count)
    ranks = range(run.ranks)
    wait_for(lambda: all(run.rank(rank)["step"] > step for rank in ranks), "every GPU to finish the step")
    return [run.rank(rank) for rank in ranks]


def check_layout(cluster, ranks, command, source):
    expected = cluster.clean(*command, ranks=ranks)
    faults = [BETWEEN_UPDATES.format(ranks - 1), INSIDE_AN_UPDATE]
    run = cluster.start(*command, ranks=ranks, faults=faults, hold_after="step 2")
    status = status_when_held(run, 2)
    result = run.wait()
    assert result.succeeded and len(result.named("injected")) == 2 and result.lines == expected, str(result)
    # No rank has two replicas, so a fault inside an update needs a snapshot.
    assert [entry["source"] for entry in result.recoveries] == [source, "memory"], str(result)
    assert [rank["protection"] for rank in status] == [source] * ranks, status
    if "pipeline" in command:
        width = ranks // 2
        replayed = [list(range(ranks - width, ranks)), list(range(width))]
        assert [entry["replayed_ranks"] for entry in result.recoveries] == replayed, str(result)
    elif "send_and_receive" not in command:
        assert all(entry["replayed_ranks"] == list(range(ranks)) for entry in result.recoveries), str(result)
    if source == "peer":
        assert result.recoveries[0]["steps_replayed"] == 1
        assert "no second replica" in result.recoveries[1]["reason"]  # the first ran the same update
    else:
        assert all(rank["protection_reason"] for rank in status)
        for entry, failed in zip(result.recoveries, (ranks - 1, 0), strict=True):
            assert set(re.findall(r"rank (\d+)", entry["reason"])) <= {str(failed)}, entry
    return status


@pytest.mark.parametrize(("ranks", "command", "source"), LAYOUTS)
def test_a_layout_recovers_from_the_source_that_status_predicted(cluster, ranks, command, source):
    status = check_layout(cluster, ranks, command.split(), source)
    if source == "peer":
        # What the script itself holds. Gradients, a frozen shard or receive buffers would be over this.
        limit = 28 << 10 if command.startswith("pipeline") else 4 << 10
        assert status[-1]["private_bytes"] % (1 << 20) <= limit


@pytest.mark.parametrize(("ranks", "source"), [(2, "memory"), *variations((4, "peer"))])
def test_the_sharded_gpt(cluster, ranks, source):
    check_layout(cluster, ranks, [GPT, "--shard", 2, "--steps", 5, "--layers", 1, "--batch", 2], source)


@pytest.mark.parametrize(("victims", "source"), [([0, 3], "peer"), ([1, 3], "memory")])
def test_two_ranks_at_once_need_a_snapshot_only_if_they_are_each_others_replicas(cluster, victims, source):
    result = cluster.survives_kill("send_and_receive", "step 2", victims, ranks=4)
    assert [entry["source"] for entry in result.recoveries] == [source]


def test_no_snapshot_replaces_the_last_that_holds_what_a_recovery_left_out(cluster):
    result = cluster.survives("kept_outputs", faults=[BETWEEN_UPDATES.format(1)])
    assert result.recoveries[-1]["source"] == "memory", str(result)
    assert "a snapshot is due" in result.recoveries[-1]["reason"]


def test_a_wait_covers_the_downloads_of_every_stream_that_it_depends_on(cluster):
    assert cluster.clean("side_download", ranks=1) == ["stale 0"]


def test_status_knows_when_a_rank_has_stepped_without_its_replica(cluster):
    run = cluster.start("uneven_inputs", environment={"STEPS": "8"}, hold_after="step 6")
    run.await_lines("step 6", 1)
    status = [run.rank(rank) for rank in (0, 1)]
    assert run.wait().succeeded
    assert [rank["protection"] for rank in status] == ["memory", "peer"]
    assert "without the others" in status[0]["protection_reason"]


def test_stages_that_never_step_together_still_get_snapshots_and_trim_their_logs(cluster):
    run = cluster.start("send_and_receive", "early", environment={"STEPS": "1000000"})
    run.await_lines("step 0")
    longest = 0

    def has_shrunk():
        nonlocal longest
        status = run.rank(1)
        longest = max(longest, status["log_bytes"])
        return status["log_bytes"] < longest and status["snapshot_step"] >= 30

    # A gate that waited for its timeout in each step would take five minutes.
    wait_for(has_shrunk, "the log to be trimmed")
    assert not run.events("fault")
    cluster.stop()


@variation
def test_a_hung_stage_is_noticed_while_another_waits_at_the_gate():
    with Cluster("--hang-timeout", "3", environment={"STEPS": "3"}) as cluster:
        faults = ["hang:rank=1,step=2,phase=backward"]
        result = cluster.survives("send_and_receive", "deep", "eager", ranks=4, faults=faults)
    assert ("hang", [1]) in [(entry["fault"], entry["ranks"]) for entry in result.recoveries]
