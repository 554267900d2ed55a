"""A trainer that crashes on one node of several."""

import signal

from tests.harness.cluster import script_path
from tests.harness.nodes import nodes
from tests.harness.tiers import variation


@variation
def test_a_crash_rewinds_every_node_and_then_once_more_with_its_marker(tmp_path, fault_free):
    script = script_path("accidents")
    with nodes(tmp_path, 2) as job:
        job.hold(2)
        job.run(script=(script, "segv", "marker"))
        job.await_step(2)
        assert job.client.checkpoint()["step"] == 3
        job.release(2)
        assert job.wait() == {0: 0, 1: 0}, job
        crashes = [
            (each["ranks"], each["step"])
            for each in job.events("exited")
            if each.get("signal") == signal.SIGSEGV
        ]
        assert crashes == [([1], 5)] * 2 and len(job.events("fault")) == 2, job
        assert set(job.lines()) == fault_free(2, script, "none", "none"), job
