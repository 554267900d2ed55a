"""Pinning host memory is slow, and holds the driver's lock. It is never a hang."""

import os
import signal

import pytest

from mulligan.host.memory import GIB, MIB
from mulligan_sim import costs, machine
from tests.harness.cluster import Cluster, wait_for
from tests.harness.tiers import variation, variations

TROUBLE = ("stalled", "fault", "bad_gpu", "escalated", "unpinned")


def pins(cluster, pid):
    """The sizes of what that process has pinned, or has begun to."""
    return [pin.size for pin in machine.recorded_pins(cluster.job_dir / "simulator") if pin.pid == pid]


def troubles(result):
    return [entry for entry in result.events if entry["event"] in TROUBLE]


@pytest.fixture(scope="module")
def quick():
    with Cluster("--snapshot-every", "1", gpus=1) as cluster:
        yield cluster


@variation
def test_a_piece_that_takes_longer_than_the_hang_timeout_is_no_hang_before_or_after_a_fault(quick):
    expected = quick.clean("large_state", 130, ranks=1)
    slow = {"MULLIGAN_SIM_COSTS": "pin=32"}  # over 4 s for a snapshot's memory
    with Cluster("--hang-timeout", "4", gpus=1, environment=slow) as cluster:
        result = cluster.run("large_state", 130, ranks=1, faults=["kill:step=5"])
    assert result.lines == expected and [entry["source"] for entry in result.recoveries] == ["memory"]
    assert [(entry["event"], entry["fault"]) for entry in troubles(result)] == [("fault", "kill")], str(
        result
    )
    (first,) = result.named("first_snapshot")
    assert first["step"] == 1 and first["bytes"] > 130 * MIB and not first["disk_bytes"] and first["fits_two"]
    assert "a snapshot is" not in result.said


def test_each_byte_is_pinned_once_and_copies_span_pieces(quick):
    """The pool has two snapshots, and so several pieces. So has the script's block."""
    expected = quick.clean("large_state", 150, 512, ranks=1)
    run = quick.start("large_state", 150, 512, ranks=1, hold_after="step 2", faults=["sticky:step=7"])
    run.await_lines("step 2")
    proxy, needed = run.rank(0)["proxy_pid"], 2 * run.rank(0)["snapshot_bytes"] + 512 * MIB
    wait_for(lambda: sum(pins(quick, proxy)) > (2 * 150 + 512) * MIB, "the pinning")
    result = run.wait()
    assert result.lines == expected and [entry["source"] for entry in result.recoveries] == ["memory"]
    assert max(pins(quick, proxy)) == 256 * MIB and sum(pins(quick, proxy)) < needed + 64 * MIB


def test_a_new_proxy_refills_the_device_before_it_pins_the_pool(quick):
    expected = quick.clean("large_state", 130, ranks=1)
    run = quick.start("large_state", 130, ranks=1, hold_after="step 3")
    run.await_lines("step 3")
    os.kill(run.rank(0)["proxy_pid"], signal.SIGKILL)
    wait_for(lambda: run.events("recovered"), "the recovery")
    proxy = run.rank(0)["proxy_pid"]
    assert sum(pins(quick, proxy)) < 100 * MIB
    (stay := run.folder / "stay").touch()
    with (run.folder / "hold").open("r+b", buffering=0):
        wait_for(lambda: sum(pins(quick, proxy)) > 2 * 130 * MIB, "the pinning")
    stay.unlink()
    assert run.wait().lines == expected


@variation
def test_a_refusal_is_journaled_and_the_snapshots_are_right_all_the_same(quick):
    expected = quick.clean("large_state", 20, 8, ranks=1)
    with Cluster("--snapshot-every", "4", "--no-validate", gpus=1) as cluster:
        run = cluster.start("large_state", 20, 8, ranks=1, hold_after="step 1", faults=["nccl:step=6"])
        run.await_lines("step 1")
        cluster.sabotage("no-pinning", 0)
        result = run.wait()
    assert result.lines == expected and result.recoveries, str(result)
    assert any("cudaHostRegister: out of memory" in entry["reason"] for entry in result.named("unpinned"))


@pytest.mark.parametrize(
    ("mibs", "modelled", "connecting", "flags"),
    [(60, 8 * GIB, 4.5, ("--hang-timeout", "4")), *variations((240, 60 * GIB, 120, ()))],
)
def test_a_healthy_large_job_that_connects_slowly_has_no_fault(mibs, modelled, connecting, flags):
    setting = f"1,connection={connecting},{costs.scaled(modelled / (mibs * MIB))}"
    with Cluster(*flags, gpus=2, environment={"MULLIGAN_SIM_COSTS": setting}) as cluster:
        run = cluster.start("large_state", mibs, hold_after="step 3")
        wait_for(
            lambda: run.events("stalled") or cluster.has_reply() or "step 3" in str(run.lines()),
            "step 3",
            timeout=900,
        )
        assert not run.events("stalled") and not cluster.has_reply(), cluster.said()
        proxy = run.rank(0)["proxy_pid"]
        result = run.wait(timeout=900)
        assert result.succeeded and not troubles(result), str(result)
        assert [entry["result"] for entry in result.named("validated")] == ["passed"]
        assert sum(pins(cluster, proxy)) > 2 * mibs * MIB


def test_a_snapshot_that_spills_is_worth_a_line(tmp_path):
    flags = "--snapshot-memory", "8MiB", "--snapshot-disk", "100MiB", "--spill-dir", tmp_path
    with Cluster(*flags, gpus=1) as cluster:
        result = cluster.run("wide", ranks=1, environment={"STEPS": "3"})
    (first,) = result.named("first_snapshot")
    assert first["bytes"] - first["disk_bytes"] <= 8 * MIB and result.said.count("is on disk") == 1, str(
        result
    )
    assert ("Two do not fit" in result.said) == (not first["fits_two"])
