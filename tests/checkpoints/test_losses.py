"""Trainers that are killed, and GPUs that are lost with no spare."""

import os
import signal

import pytest

from tests.harness.cluster import Cluster, wait_for
from tests.harness.tiers import variations


def test_a_killed_trainer_rewinds_the_job_until_the_bound():
    with Cluster(gpus=2) as cluster:
        expected = cluster.clean("short_batch")
        run = cluster.start("short_batch", hold_after="step 2")
        run.await_lines("step 2")
        assert cluster.client.checkpoint()["step"] == cluster.client.status()["checkpoint_step"] == 3
        os.kill(run.rank(0)["trainer_pid"], signal.SIGKILL)
        wait_for(lambda: run.events("recovered"), "the rewind")
        cluster.inject("trainer:rank=1,step=6,phase=backward")
        cluster.inject("sticky:rank=0,step=7")
        result = run.wait()
        assert result.succeeded and result.lines == expected, str(result)
        seen = [(e["fault"], e["ranks"], e["source"], e["steps_replayed"]) for e in result.recoveries]
        assert seen == [("trainer", [0], "disk", 1), ("trainer", [1], "disk", 4), ("sticky", [0], "peer", 1)]
        assert all(entry["replayed_ranks"] == [0, 1] and entry["exact"] for entry in result.recoveries)


@pytest.mark.parametrize(
    ("ranks", "fault"),
    variations((2, "lost:rank=1,step=6,phase=backward"), (1, "lost:step=5,phase=backward")),
)
def test_a_lost_gpu_with_no_spare_suspends_the_job(ranks, fault):
    with Cluster("--copy-budget", "0", "--snapshot-every", "1000", gpus=ranks) as cluster:
        expected = cluster.clean("batch_norm", ranks=ranks)
        run = cluster.start("batch_norm", ranks=ranks, faults=[fault])
        result = run.wait()
        assert cluster.process.returncode == 75 and "no spare is left" in result.said, str(result)
        # Without a replica the device replays from its snapshot. The script repeats nothing either way.
        assert result.named("suspended")[0]["step"] == (6 if ranks == 2 else 2)
        cluster.resume("--sim-gpus", ranks + 1)
        result = run.wait()
        assert result.succeeded and result.lines == expected, str(result)
        assert len(result.named("resumed")) == 1 and not result.recoveries
