"""A job with no replica gets a snapshot at every step, unasked."""

import os
import signal

import pytest

from mulligan.host.memory import MIB
from mulligan_sim import machine
from tests.harness import cluster as harness
from tests.harness.cluster import Cluster, wait_for
from tests.harness.tiers import variation

FLAGS = "--copy-budget", "0", "--validate-every", "1000"
SMALL_WORKSPACES = {"CUBLAS_WORKSPACE_CONFIG": ":16:1", "CUBLASLT_WORKSPACE_SIZE": "16"}
SCRIPT = "takes_turns"


@pytest.fixture(scope="module")
def cluster():
    with Cluster(*FLAGS, gpus=2, environment=SMALL_WORKSPACES) as cluster:
        yield cluster


class Turns:
    def __init__(self, cluster, *words, ranks=1, faults=()):
        self._expected = cluster.clean(SCRIPT, *words, "at_once", ranks=ranks)
        self.run = cluster.start(SCRIPT, *words, ranks=ranks, faults=faults)

    def run_to(self, step):
        """The ranks then wait to begin it."""
        for earlier in range(step - 1):
            (self.run.folder / f"go-{earlier}").touch()
        self.run.await_lines(f"step {step - 1}")

    def await_snapshot(self, step):
        self.run_to(step)
        for rank in range(self.run.ranks):
            wait_for(lambda: self.run.rank(rank)["snapshot_step"] == step, f"snapshot {step}")  # noqa: B023
        return self.run.rank(0)

    def kill(self, rank=0):
        before = len(self.run.events("recovered"))
        os.kill(self.run.rank(rank)["proxy_pid"], signal.SIGKILL)
        wait_for(lambda: self.run.events("recovered")[before:], "the recovery")

    def finish(self):
        (self.run.folder / "go").touch()
        result = self.run.wait()
        assert result.succeeded and result.lines == self._expected, str(result)
        return [(entry["fault"], entry["source"], entry["steps_replayed"]) for entry in result.recoveries]


def test_one_step_is_redone_and_only_what_has_changed_is_copied(cluster):
    turns = Turns(cluster, "large")
    for step in (2, 3, 4, 5):
        status = turns.await_snapshot(step)
    # Of 22 MiB of weights, a layer of 5 MiB and one chunk of the table change. The gradients are left out.
    assert 21 * MIB < status["snapshot_bytes"] < 28 * MIB, status
    assert 8 * MIB < status["snapshot_copied_bytes"] < 11 * MIB, status
    turns.kill()
    # A new proxy takes none until it has pinned the pool, which it begins in its first update.
    (stay := turns.run.folder / "stay").touch()
    (turns.run.folder / "go-4").touch()
    proxy, simulator = turns.run.rank(0)["proxy_pid"], cluster.job_dir / "simulator"
    wait_for(
        lambda: any(pin.pid == proxy and pin.size > 40 * MIB for pin in machine.recorded_pins(simulator)),
        "the pinning",
    )
    stay.unlink()
    turns.await_snapshot(6)
    turns.kill()
    assert turns.finish() == [("kill", "memory", 1)] * 2


def test_gradients_that_are_read_after_the_update_are_not_left_out(cluster):
    faults = [f"kill:step={step},phase=backward" for step in (3, 6)]
    result = cluster.survives(SCRIPT, "reads_gradients", "at_once", ranks=1, faults=faults)
    assert [entry["source"] for entry in result.recoveries] == ["memory"] * 2, str(result)


def test_a_weight_that_an_update_has_ruined_is_undone_when_it_gives_a_nan_steps_later(cluster):
    turns = Turns(cluster, "fragile", faults=["bitflip:step=3,phase=optimizer"])
    for step in range(2, 6):
        turns.await_snapshot(step)
    ((fault, source, _),) = turns.finish()
    assert (fault, source) == ("nan", "memory")


@variation
def test_a_nan_that_has_passed_through_several_snapshots_is_undone(cluster):
    turns = Turns(cluster, "unscanned", faults=["nan:step=4,phase=forward"])
    for step in range(2, 8):
        turns.await_snapshot(step)
    ((fault, source, _),) = turns.finish()
    assert (fault, source) == ("nan", "memory")


@variation
def test_replicas_get_none_and_keep_their_way_back_however_often_they_fail(cluster):
    faults = [f"kill:rank=1,step={step},phase=optimizer" for step in (2, 3)]
    run = cluster.start("plain", faults=faults, hold_after="step 5")
    run.await_lines("step 5")
    status, result = run.rank(0), run.wait()
    assert result.succeeded and [entry["source"] for entry in result.recoveries] == ["memory"] * 2, str(
        result
    )
    assert status["snapshot_step"] < 6 and status["snapshot_interval_seconds"] >= 10


def test_shards_get_them_under_a_lease_with_no_coordinator(monkeypatch):
    monkeypatch.setattr(harness, "IS_REMOTE", True)
    with Cluster(*FLAGS, gpus=2, environment=SMALL_WORKSPACES) as cluster:
        turns = Turns(cluster, "sharded", ranks=2)
        for step in (2, 3):
            turns.await_snapshot(step)
        coordinator = cluster.client.status()["coordinator_pid"]
        os.kill(coordinator, signal.SIGSTOP)
        turns.run_to(4)
        os.kill(coordinator, signal.SIGKILL)
        wait_for(lambda: turns.run.events("coordinator_restarted"), "the next coordinator")
        for step in (4, 5, 6):
            turns.await_snapshot(step)
        turns.kill(rank=1)
        assert turns.finish() == [("kill", "memory", 1)]


@variation
def test_shards_keep_a_way_back_under_a_lease(monkeypatch):
    monkeypatch.setattr(harness, "IS_REMOTE", True)
    with Cluster(*FLAGS, gpus=2, environment=SMALL_WORKSPACES) as cluster:
        turns = Turns(
            cluster, "sharded", "fragile", ranks=2, faults=["bitflip:rank=1,step=3,phase=optimizer"]
        )
        for step in range(2, 6):
            turns.await_snapshot(step)
        ((fault, source, _),) = turns.finish()
        assert (fault, source) == ("nan", "memory")


@variation
def test_with_no_room_for_a_way_back_the_old_snapshot_stays():
    with Cluster(*FLAGS, "--snapshot-memory", "110M", gpus=1, environment=SMALL_WORKSPACES) as cluster:
        run = cluster.start(SCRIPT, "large", "at_once", ranks=1, hold_after="step 5")
        run.await_lines("step 5")
        status, result = run.rank(0), run.wait()
    assert result.succeeded and result.named("first_snapshot")[0]["fits_two"], str(result)
    assert status["snapshot_interval_seconds"] >= 10 and status["snapshot_bytes"] > 110 * MIB / 3
