"""Snapshots and the log stay within what they were given."""

import os
import signal

import pytest

from mulligan.host.memory import MIB
from tests.harness.cluster import Cluster, wait_for
from tests.harness.tiers import variation, variations

LONG = {"STEPS": "200"}


@pytest.fixture(scope="module")
def cluster():
    with Cluster(
        "--log-budget",
        "4MiB",
        "--snapshot-every",
        "25",
        "--snapshot-memory",
        "200MiB",
        "--snapshot-disk",
        "0",
        gpus=2,
    ) as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("script", "ranks"), [("no_optimizer", 1), *variations(("plain", 1), ("no_optimizer", 2))]
)
def test_a_small_log_brings_snapshots_forward(cluster, script, ranks):
    expected = cluster.run(script, ranks=ranks, environment=LONG).lines
    run = cluster.start(script, ranks=ranks, environment=LONG, hold_after="step 195 ")
    run.await_lines("step 195 ")
    status = run.rank(0)
    assert status["protection"] == "memory" and status["snapshot_bytes"] and status["log_bytes"] <= 4 * MIB
    os.kill(status["proxy_pid"], signal.SIGKILL)
    result = run.wait()
    assert result.lines == expected and [entry["source"] for entry in result.recoveries] == ["memory"], str(
        result
    )


def test_an_upload_larger_than_the_log_leaves_the_job_protected_again(cluster):
    result = cluster.survives("large_upload", "12", faults=["kill:step=5,phase=backward"], ranks=1)
    assert result.recoveries[0]["source"] == "memory"


def test_pinned_batches_larger_than_the_log_pass_through_it(cluster):
    assert cluster.clean("pinned_batches", ranks=1)[-1].startswith("digest")


def test_with_no_room_for_a_snapshot_a_replica_still_serves(cluster):
    result = cluster.survives("large_upload", "120", faults=["kill:rank=1,step=5,phase=backward"])
    assert result.recoveries[0]["source"] == "peer"


def test_with_no_source_left_the_job_stops_with_the_reason(cluster):
    run = cluster.start("large_upload", "220", ranks=1, hold_after="step 3")
    run.await_lines("step 3")
    status = run.rank(0)
    assert status["protection"] == "none" and "--snapshot-memory" in status["protection_reason"]
    os.kill(status["proxy_pid"], signal.SIGKILL)
    wait_for(lambda: run.events("stopped"), "the job to stop")
    result = run.wait()
    assert "--snapshot-memory" in result.named("stopped")[0]["reason"] and "Traceback" not in result.said


@variation
def test_a_job_that_requires_protection_stops_once_it_has_none():
    with Cluster(
        "--require-protection",
        "--snapshot-memory",
        "100MiB",
        "--snapshot-disk",
        "0",
        "--log-budget",
        "4MiB",
        gpus=1,
    ) as cluster:
        assert cluster.clean("plain", ranks=1)
        result = cluster.run("large_upload", "120", ranks=1)
        assert result.codes is None and not any(line.startswith("digest") for line in result.lines), str(
            result
        )
        assert "--require-protection: rank 0 could not be recovered" in result.named("stopped")[0]["reason"]
