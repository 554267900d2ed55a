"""Nodes in network namespaces, under torchrun. Every job must end on the bits of a fault-free one."""

import os
import signal

from tests.harness.cluster import GPT
from tests.harness.nodes import nodes


def test_one_job_meets_every_kind_of_trouble(tmp_path, fault_free):
    script = GPT, "--steps=24"
    with nodes(tmp_path, 3, spares=1) as job:
        job.environment["MULLIGAN_SIM_NETWORK_TIMEOUT"] = "3"
        job.hold(6, 9, 12, 16, 20)
        job.run(
            "--node-timeout=16",  # a stopped coordinator is replaced within half of it
            "--snapshot-every=100",
            "--inject=sticky:rank=1,step=5,phase=backward",
            script=script,
        )

        # A GPU fails, and a replica on another host refills it.
        job.await_step(6)
        recovery = job.await_event("recovered")
        assert (recovery["fault"], recovery["source"], recovery["steps_replayed"]) == ("sticky", "peer", 1), (
            job
        )

        # Training goes on with no coordinator, and the next one needs no recovery.
        coordinator = job.client.status()["coordinator_pid"]
        os.kill(coordinator, signal.SIGSTOP)
        job.release(6)
        job.await_step(9)
        assert not job.events("coordinator_restarted"), job
        os.kill(coordinator, signal.SIGKILL)
        job.await_event("coordinator_restarted")
        assert job.client.status()["recoveries"] == 1

        # A link is cut for long enough that NCCL gives up.
        job.hosts[2].cut()
        job.release(9)
        job.until(lambda: job.client.status()["state"] == "recovering", "NCCL's error")
        job.hosts[2].mend()
        assert job.await_event("recovered", 2)["fault"] == "nccl", job
        job.await_step(12)

        # A node moves to the spare. The request is made on a third.
        moved = job.call(2, "migrate", "--rank=1", "--node=host3")
        assert moved.returncode == 0 and "moved the ranks of host1 to host3" in moved.stdout, (moved, job)
        assert [rank["node"] for rank in job.client.status()["ranks"]] == ["host0", "host3", "host2"]
        job.release(12)
        job.await_step(16)

        # A node vanishes, and its disk with it. The first of its buddies has the checkpoint.
        step = job.client.checkpoint()["step"]
        assert job.await_event("buddy_copies")["step"] == step
        job.release(16)
        job.await_step(20)
        job.hosts[2].kill()
        os.rename(job.job_dir / "checkpoints/node-2", tmp_path / "lost")
        expected = fault_free(3, *script)  # while the node's timeout runs out
        recovery = job.await_event("recovered", 3)
        assert (recovery["fault"], recovery["source"], recovery["ranks"]) == ("node", "buddy", [2]), job
        job.release(20)

        assert job.wait() == {0: 0, 1: 0, 2: -signal.SIGKILL, 3: 0}, job
        assert set(job.lines()) == expected, job
        assert len(job.events("recovered")) == 3 and job.events("recovered", rank=3) == job.events(
            "recovered"
        )
