"""A proxy runs where its trainer does, and under the same limits."""

import os
import resource
import signal
from pathlib import Path

import pytest

from mulligan.host import binding
from tests.harness.cluster import Cluster, wait_for
from tests.harness.tiers import variation

CPU = max(os.sched_getaffinity(0))
pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="there is only one CPU")


def memory_policy(task):
    maps = Path(task) / "numa_maps"
    return maps.read_text().split()[1] if maps.exists() else None


def check_proxy(run, policy):
    """Returns its process id."""
    pid = run.rank(0)["proxy_pid"]
    threads = list(Path(f"/proc/{pid}/task").iterdir())
    assert len(threads) > 1
    for thread in threads:
        assert (os.sched_getaffinity(int(thread.name)), memory_policy(thread)) == ({CPU}, policy)
    assert resource.prlimit(pid, resource.RLIMIT_MEMLOCK)[0] == 12288
    return pid


def has_standby(cluster, run):
    status = run.rank(0)
    agent = cluster.events()[0]["agent_pid"]
    children = Path(f"/proc/{agent}/task/{agent}/children").read_text().split()
    proxies = [pid for pid in children if b"mulligan.proxy" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    return {int(pid) for pid in proxies} - {status["proxy_pid"]}


@variation
def test_the_first_proxy_the_standby_and_that_of_a_restored_trainer_are_bound():
    with Cluster(gpus=1) as cluster:
        expected = cluster.clean("bound", CPU, ranks=1)
        run = cluster.start("bound", CPU, ranks=1, hold_after="step 3")
        run.await_lines("step 3")
        policy = memory_policy(f"/proc/{run.rank(0)['trainer_pid']}")
        first = check_proxy(run, policy)

        standby = wait_for(lambda: has_standby(cluster, run), "a standby")
        os.kill(first, signal.SIGKILL)
        wait_for(lambda: run.events("recovered"), "the recovery")
        assert check_proxy(run, policy) in standby

        cluster.client.checkpoint()
        os.kill(run.rank(0)["trainer_pid"], signal.SIGKILL)
        wait_for(lambda: len(run.events("recovered")) == 2, "the rewind")
        check_proxy(run, policy)
        assert os.sched_getaffinity(run.rank(0)["trainer_pid"]) == {CPU}
        assert run.wait().lines == expected


def test_cpus_that_another_machine_lacks_are_forgotten():
    saved = binding.Binding((CPU, 1 << 12), "bind:1", {"CORE": (0, 0)})
    assert binding.restore(saved, os.getpid()) == binding.Binding(limits=saved.limits)
