"""Mulligan is upgraded in place under a job of several nodes, each with its copy at another path."""

import shutil

from tests.checkpoints.test_upgrades import NOT_FOR_OLD_JOBS, install, upgrade
from tests.harness.nodes import nodes
from tests.harness.tiers import variation


@variation
def test_nodes_that_join_or_resume_after_an_upgrade_take_the_jobs_build(tmp_path, fault_free):
    def run(rank):
        job.environment["MULLIGAN_BUILDS"] = str(tmp_path / f"builds/{rank}")
        job.run(only=[rank])

    site = tmp_path / "site"
    with nodes(tmp_path, 2, spares=1) as job:
        install(site)
        job.environment["PYTHONPATH"] += f":{site}"
        job.hold(3)
        run(0)
        run(1)
        job.await_step(3)
        upgrade(site, [*NOT_FOR_OLD_JOBS, "mulligan/coordinator/cluster/main.py"])
        job.client.checkpoint()
        run(2)  # It gets node 0's copy, and then the processes that know node 1's.
        job.until(lambda: len(job.client.status()["nodes"]) == 3, "the spare")
        assert job.client.migrate_node("host1", None)["node"] == "host2"
        job.client.suspend()
        assert job.wait() == {0: 75, 1: 75, 2: 75}, job

        shutil.rmtree(tmp_path / "builds")
        job.release(3)
        job.resume()
        assert job.wait() == {0: 0, 1: 0, 2: 0}, job
        assert sorted(job.lines()) == sorted(fault_free(2)), job
