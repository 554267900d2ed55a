"""Nodes, trainers and coordinators that go away."""

import os
import signal
import subprocess
import time

import pytest

from tests.harness.cluster import GPT, script_path
from tests.harness.nodes import nodes
from tests.harness.tiers import variation

pytestmark = variation


def checkpoint_in(job, step):
    job.await_step(step)
    assert job.client.checkpoint()["step"] == step + 1
    job.release(step)


def test_a_job_resumes_with_its_nodes_on_other_hosts_and_can_be_exported(tmp_path, fault_free):
    with nodes(tmp_path, 2) as job:
        job.hold(5)
        job.run()
        job.await_step(5)
        assert job.call(1, "suspend").returncode == 0, job
        assert job.wait() == {0: 75, 1: 75}, job
        exported = job.call(0, "export", f"--output={tmp_path}/weights.pt")
        assert exported.returncode == 0 and (tmp_path / "weights.pt").exists(), exported
        job.release(5)
        job.resume(hosts=[1, 0])
        assert job.wait() == {0: 0, 1: 0}, job
        assert [len(job.events("suspended", rank)) for rank in (0, 1)] == [1, 1], "each journal goes on"
        assert sorted(job.lines()) == sorted(fault_free(2)), job


def test_a_node_that_is_cut_off_ends_its_ranks_before_a_spare_starts_them(tmp_path, fault_free):
    with nodes(tmp_path, 2, spares=1) as job:
        job.environment["MULLIGAN_SIM_NETWORK_TIMEOUT"] = "2"
        job.hold(3, 6, 9)
        job.run("--node-timeout=6", "--buddy-memory=0")
        checkpoint_in(job, 3)
        job.await_step(6)
        old = job.client.status()["ranks"][1]["trainer_pid"]
        job.hosts[1].cut()
        job.release(6)
        replaced = job.await_event("node_replaced")
        assert (
            job.events("cut_off", rank=1)[0]["time"] < replaced["time"]
            and old not in job.hosts[1].processes()
        )
        job.hosts[1].mend()
        assert job.await_event("recovered")["source"] == "disk", job
        job.await_step(9)

        def states():
            return {node["name"]: node["state"] for node in job.client.status()["nodes"]}

        job.until(
            lambda: states() == {"host0": "running", "host2": "running", "host1": "spare"}, "its return"
        )
        job.release(9)
        assert job.wait() == {0: 0, 1: 0, 2: 0}, job
        assert set(job.lines()) == fault_free(2) and len(job.events("recovered")) == 1, job


def test_a_killed_trainer_rewinds_every_node_to_replicas_that_were_written_once(tmp_path, fault_free):
    with nodes(tmp_path, 2) as job:
        job.hold(6)
        job.run(
            "--checkpoint-every=3", "--inject=trainer:rank=1,step=7", script=(script_path("mostly_frozen"),)
        )
        job.await_event("checkpoint", 2)
        job.await_step(6)
        job.release(6)
        assert job.wait() == {0: 0, 1: 0}, job
        first, second = (each["device_bytes"] for each in job.events("checkpoint")[:2])
        assert 24 << 20 < first < 48 << 20 and 0.9 < second / (3 * 2000 * 64) < 1.5, (first, second)
        assert [(each["fault"], each["ranks"]) for each in job.events("recovered")] == [("trainer", [1])], job
        assert set(job.lines()) == fault_free(2, "mostly_frozen"), job


def test_without_node_0_the_others_ask_to_be_resumed(tmp_path, fault_free):
    with nodes(tmp_path, 2) as job:
        job.hold(3, 6)
        job.run("--node-timeout=5")
        checkpoint_in(job, 3)
        job.await_step(6)
        job.hosts[0].kill()
        assert job.wait() == {0: -signal.SIGKILL, 1: 75} and "mulligan resume" in job.said(1), job
        job.release(6)
        job.resume()
        assert job.wait() == {0: 0, 1: 0}, job
        assert set(job.lines()) == fault_free(2), job


@pytest.mark.parametrize("snapshots", [1, 4])
def test_the_coordinator_may_die_at_any_moment(tmp_path, fault_free, snapshots):
    """It is killed at each fault, so in a recovery, and after each recovery, so near a snapshot."""
    script, steps = (GPT, "--steps=20"), (6, 13)
    with nodes(tmp_path, 2) as job:
        job.hold(2, 19)
        faults = (f"--inject=sticky:rank=1,step={step},phase=backward" for step in steps)
        job.run(f"--snapshot-every={snapshots}", *faults, script=script)
        job.await_step(2)
        coordinator = job.client.status()["coordinator_pid"]
        job.release(2)
        for deaths, step in enumerate(steps):
            job.await_event("injected", deaths + 1)
            os.kill(coordinator, signal.SIGKILL)
            job.await_event("coordinator_restarted", 2 * deaths + 1)
            coordinator = job.client.status()["coordinator_pid"]
            job.await_step(step + 1)
            os.kill(coordinator, signal.SIGKILL)
            job.await_event("coordinator_restarted", 2 * deaths + 2)
            coordinator = job.client.status()["coordinator_pid"]
        job.release(19)
        assert job.wait() == {0: 0, 1: 0}, job
        assert sorted(job.lines()) == sorted(fault_free(2, *script)), job


def test_a_fault_with_no_coordinator_strikes_once_and_is_reported(tmp_path, fault_free):
    """The first and the last are under a lease, and the second is in a step that takes a snapshot."""
    script, faults = (GPT, "--steps=28"), {7: "sticky:rank=1", 15: "kill:rank=0", 22: "nan:rank=1"}
    holds = 5, 14, 19
    with nodes(tmp_path, 2) as job:
        job.hold(*holds)
        injections = (f"--inject={fault},step={step},phase=backward" for step, fault in faults.items())
        job.run("--snapshot-every=15", "--validate-every=1000", *injections, script=script)
        for count, (hold, step) in enumerate(zip(holds, faults, strict=True), 1):
            job.await_step(hold)
            coordinator = job.client.status()["coordinator_pid"]
            os.kill(coordinator, signal.SIGSTOP)
            job.release(hold)
            job.await_step(step - 1)
            time.sleep(2)
            os.kill(coordinator, signal.SIGKILL)
            job.await_event("recovered", count)
        assert job.wait() == {0: 0, 1: 0} and "never struck" not in job.said(0), job
        assert [each["fault"] for each in job.events("fault")] == ["sticky", "kill", "nan"], job
        assert sorted(job.lines()) == sorted(fault_free(2, *script)), job


def test_a_spare_behind_a_relay_takes_the_relays_place(tmp_path, fault_free):
    """Node 0 relays for node 1, and node 2 for the spare."""
    with nodes(tmp_path, 3, spares=1) as job:
        job.hold(3, 7)
        job.run("--nodes-per-relay=2", "--node-timeout=9", "--inject=sticky:rank=1,step=5,phase=backward")
        checkpoint_in(job, 3)
        job.await_step(7)
        assert job.await_event("recovered")["source"] == "peer", job

        def direct():
            listed = subprocess.check_output(job.hosts[0].command("ss", "-Htn", "sport", ":29501"), text=True)
            return [host.name for host in job.hosts[1:] if host.address in listed]

        job.until(lambda: direct() == ["host2"], "the move to the relays")
        job.hosts[2].kill()
        assert job.await_event("recovered", 2)["fault"] == "node", job
        job.release(7)
        assert job.wait() == {0: 0, 1: 0, 2: -signal.SIGKILL, 3: 0}, job
        assert set(job.lines()) == fault_free(3), job


def test_a_copy_that_dies_with_the_coordinator_is_made_again(tmp_path):
    """It is held up by a network that drops the lowest class of traffic."""
    with nodes(tmp_path, 2) as job:
        job.hold(3)
        job.run()
        job.await_step(3)
        coordinator = job.client.status()["coordinator_pid"]
        for host in job.hosts:
            host.shell("ip rule add tos 0x04 blackhole")
        step = job.client.checkpoint()["step"]
        os.kill(coordinator, signal.SIGKILL)
        assert not job.events("buddy_copies"), job
        for host in job.hosts:
            host.shell("ip rule del tos 0x04 blackhole")
        job.await_event("buddy_copies")
        assert [node["buddy_step"] for node in job.client.status()["nodes"]] == [step, step]
        job.release(3)
        assert job.wait() == {0: 0, 1: 0}, job
