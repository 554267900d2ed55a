"""Checkpoints of several nodes, for a user with no privileges."""

from tests.cluster.test_losses import checkpoint_in
from tests.harness.nodes import nodes
from tests.harness.tiers import variation


@variation
def test_a_job_is_rewound_cannot_move_a_node_and_resumes_on_other_hosts(tmp_path, fault_free):
    with nodes(tmp_path, 2, spares=1, unprivileged=True) as job:
        job.hold(3, 7)
        job.run("--inject=trainer:rank=1,step=5")
        checkpoint_in(job, 3)
        assert job.await_event("recovered")["fault"] == "trainer"
        job.await_step(7)
        refusal = job.call(0, "migrate", "--node=host1")
        assert refusal.returncode and "only root can move a node" in refusal.stderr, refusal
        assert job.call(1, "suspend").returncode == 0, job
        assert set(job.wait().values()) == {75}, job
        job.release(7)
        job.resume(hosts=[2, 0, 1])
        assert set(job.wait().values()) == {0}, job
        assert set(job.lines()) == fault_free(2), job


@variation
def test_a_spare_takes_the_place_of_a_lost_node(tmp_path, fault_free):
    with nodes(tmp_path, 2, spares=1, unprivileged=True) as job:
        job.hold(3, 6)
        job.run("--node-timeout=6")
        checkpoint_in(job, 3)
        job.await_step(6)
        job.hosts[1].kill()
        job.release(6)
        job.await_event("node_replaced")
        assert job.wait()[0] == 0 and set(job.lines()) == fault_free(2), job
