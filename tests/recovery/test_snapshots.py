"""Snapshots that cost little, and are right all the same."""

import os
import signal

import pytest

from mulligan.host.memory import MIB
from tests.harness.cluster import Cluster, wait_for
from tests.harness.tiers import variations


@pytest.fixture(scope="module")
def cluster():
    room = "--snapshot-memory", "32MiB", "--snapshot-disk", "1GiB"
    with Cluster("--snapshot-every", "2", *room, gpus=2) as cluster:
        yield cluster


def held_at_a_snapshot(cluster, script, *arguments, ranks=1):
    run = cluster.start(script, *arguments, ranks=ranks, hold_after="step 6")
    run.await_lines("step 6")
    return run, run.rank(0)


def test_unchanged_chunks_are_skipped_and_what_exceeds_the_cap_is_on_disk(cluster):
    expected = cluster.clean("large_upload", "64", ranks=1)
    run, status = held_at_a_snapshot(cluster, "large_upload", "64")
    assert status["snapshot_step"] == 6 and status["snapshot_bytes"] > 64 * MIB
    assert status["snapshot_bytes"] - status["snapshot_disk_bytes"] <= 32 * MIB
    assert 0 < status["snapshot_copied_bytes"] < status["snapshot_bytes"] - 64 * MIB
    os.kill(status["proxy_pid"], signal.SIGKILL)
    result = run.wait()
    assert result.lines == expected and [entry["source"] for entry in result.recoveries] == ["memory"]
    assert result.recoveries[0]["steps_replayed"] <= 2


@pytest.mark.parametrize("ranks", [1, *variations(2)])
def test_weights_that_change_under_the_copy_never_reach_a_snapshot(cluster, ranks):
    faults = [f"kill:step={step},phase=backward" for step in (3, 5, 7)]
    result = cluster.survives("restless_weights", faults=faults, ranks=ranks)
    assert {entry["source"] for entry in result.recoveries} == {"memory"}
    assert result.recoveries[-1]["steps_replayed"] <= 2


def test_a_fault_while_the_copy_is_under_way_uses_the_snapshot_before(cluster):
    result = cluster.survives("wide", faults=[f"kill:step={step},call=1" for step in (4, 6)], ranks=1)
    assert all(entry["source"] == "memory" and entry["steps_replayed"] <= 5 for entry in result.recoveries)


def test_corrected_ecc_errors_bring_the_next_snapshot_forward():
    with Cluster("--snapshot-every", "1000", gpus=1) as cluster:
        expected = cluster.clean("plain", ranks=1)
        run = cluster.start("plain", ranks=1, hold_after="step 3", faults=["kill:step=6"])
        run.await_lines("step 3")
        assert run.rank(0)["snapshot_step"] == 2  # that of the validation
        cluster.sabotage("corrected", 0)
        wait_for(lambda: run.events("warning"), "the warning")
        result = run.wait()
        assert result.lines == expected and [entry["steps_replayed"] for entry in result.recoveries] == [2]


def test_a_pool_that_shrinks_and_grows_again_still_holds_the_snapshots():
    with Cluster("--snapshot-every", "2", gpus=1) as cluster:
        result = cluster.survives("shrinking_state", faults=["kill:step=15,phase=backward"], ranks=1)
    assert [(entry["source"], entry["steps_replayed"] <= 4) for entry in result.recoveries] == [
        ("memory", True)
    ]
