"""The link between a trainer's home and its proxy's host."""

import os
import signal

from tests.harness.cluster import script_path
from tests.harness.descriptors import open_files
from tests.harness.nodes import nodes
from tests.harness.tiers import variation


def test_a_proxy_whose_host_misses_the_freeze_delivers_nothing_and_is_ended_there(tmp_path, fault_free):
    """The host's agent stands still. Its proxy waits in a collective, and could still answer the trainer."""
    with nodes(tmp_path, 1, spares=1) as job:
        job.hold(4, 6)
        job.run("--inject=nccl:rank=0,step=5,phase=forward", script=[script_path("reads_a_sum")], ranks=2)
        job.await_step(4)
        assert job.call(0, "migrate", "--rank=1", "--node=host1", "--gpu=0").returncode == 0, job
        remote = job.client.status()["ranks"][1]["proxy_pid"]
        assert remote in job.hosts[1].processes() and "asks 1 5" in job.lines(), job
        agent = job.events("started", rank=1)[0]["agent_pid"]
        os.kill(agent, signal.SIGSTOP)
        job.release(4)
        job.await_step(6)
        assert "has been silent" in str(job.events("fault")), job

        os.kill(agent, signal.SIGCONT)
        job.until(lambda: remote not in job.hosts[1].processes(), "the end of the orphan")
        job.until(lambda: not open_files(agent, "mulligan-mirror"), "the mirror's memory to be freed")
        job.release(6)
        assert job.wait()[0] == 0, job
        assert set(job.lines()) == fault_free(2, "reads_a_sum"), job


@variation
def test_a_hosts_xid_moves_a_rank_on_and_a_kernel_that_reads_pinned_memory_suspends_it(tmp_path):
    with nodes(tmp_path, 1, spares=2, unprivileged=True) as job:
        job.hold(0, 1)
        job.run("--node-timeout=8", script=[script_path("vendor_calls"), "late_zero_copy"])
        job.await_step(0)
        job.sabotage(0, "vanish", 0)
        job.await_event("recovered")
        first = job.await_event("moved")["node"]
        job.sabotage(int(first.removeprefix("host")), "xid", 0)
        assert job.await_event("moved", 2)["old_node"] == first, job
        job.await_event("recovered", 2)
        assert first in [each["node"] for each in job.events("bad_gpu") if each["xid"] == 79], job
        job.release(0)
        job.await_step(1)
        job.release(1)
        assert set(job.wait().values()) == {75} and "pinned host memory" in job.said(0), job
        job.until_empty()
        job.resume()
        assert set(job.wait().values()) == {0} and job.lines() == ["step 0 4.0", "step 1 4.0", "ok"], job
