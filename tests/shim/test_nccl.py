"""What NCCL gets to see of the script's settings, and what a watchdog's calls wait for."""

import os
import signal
import sys

import pytest

from mulligan_sim.machine import recorded_communicators
from tests.harness.cluster import Cluster, script_path, wait_for
from tests.harness.shell import TWO_RANKS, Shell
from tests.harness.tiers import variation


@pytest.fixture(scope="module")
def cluster():
    with Cluster("--log-budget", "8M", gpus=2, environment={"GLOO_SOCKET_IFNAME": "lo"}) as cluster:
        yield cluster


def built(folder):
    """Rank 1's communicators. The proxy's are all non-blocking, and it makes splits as any other."""
    named = [each for each in recorded_communicators(folder) if each.rank == 1 and "commName" in each.config]
    return [(each.ids or 1, each.config | {"blocking": "0"}) for each in named]


def test_a_communicator_is_built_and_rebuilt_as_in_a_direct_run(cluster, tmp_path):
    shell, folder = Shell(tmp_path), tmp_path / "simulator"
    shell.environment["GLOO_SOCKET_IFNAME"] = "lo"
    folder.mkdir()
    direct = [sys.executable, "-m", "mulligan_sim", "--gpus", 2, "--folder", folder, "--", *TWO_RANKS]
    done = shell.call(*direct, script_path("nccl_calls"), "configurations", program=())
    assert done.returncode == 0, done.stderr
    (roots, parents), (_, heirs), (_, shorter) = expected = built(folder)
    assert roots == 2 and parents == heirs != shorter and parents["112"] == "15"

    run = cluster.start("nccl_calls", "configurations", hold_after="built")
    run.await_lines("built")
    os.kill(run.rank(1)["proxy_pid"], signal.SIGKILL)
    wait_for(lambda: run.events("recovered"), "the recovery")
    result = run.wait()
    assert result.succeeded, str(result)
    both = built(cluster.job_dir / "simulator")
    assert both[:3] == expected and sorted(both[3:], key=expected.index) == sorted(
        expected, key=expected.index
    )
    assert [entry["name"] for entry in result.named("compatibility")] == ["splitShare"]


def test_what_is_dropped_is_said_once_for_the_whole_job(cluster):
    result = cluster.run("nccl_calls", "dropped_settings")
    assert result.succeeded, str(result)
    assert [entry["name"] for entry in result.named("compatibility")] == [
        "ncclCommRegister",
        "ncclCollConfig_t",
    ]
    assert result.said.count("ncclCommRegister") == 1


def test_a_watchdog_is_not_held_up_by_a_thread_that_waits_for_room(cluster):
    run = cluster.start("watchdog", ranks=1, hold_after="ready")
    run.await_lines("ready")
    os.kill(proxy := run.rank(0)["proxy_pid"], signal.SIGSTOP)
    hold = os.open(run.folder / "hold", os.O_RDWR)
    try:
        wait_for(lambda: "polled" in run.lines(), "the watchdog's calls to return", timeout=30)
    finally:
        os.close(hold)
        os.kill(proxy, signal.SIGCONT)
    result = run.wait()
    assert result.succeeded and not result.named("fault"), str(result)


@variation
def test_an_event_at_a_collectives_launch_is_refused_by_name(cluster):
    result = cluster.run("nccl_calls", "launch_event")
    assert (
        result.codes is None
        and "ncclAllReduceConfig is not supported: its launchCompletionEvent" in result.said
    )
