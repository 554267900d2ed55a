"""A job's files after a rewind, and after a crash. tests/criu/test_undo.py has each kind of change."""

import os
import signal

from mulligan.job_folder import JobFolder
from tests.harness.cluster import Cluster, wait_for
from tests.harness.tiers import variation


def test_a_script_finds_its_files_as_it_left_them_after_a_rewind():
    with Cluster("--checkpoint-every", "8", gpus=1) as cluster:
        result = cluster.survives("writes_files", ranks=1, faults=["trainer:step=13"])
        assert [entry["source"] for entry in result.recoveries] == ["disk"]
        rewound = cluster.job_dir / "rewound"
        assert (rewound / "10/model.pt").exists() and "seen.bin is back" in rewound.with_suffix(
            ".txt"
        ).read_text()
        assert str(rewound) in result.said


@variation
def test_a_script_finds_its_files_as_it_left_them_after_a_crash():
    with Cluster("--checkpoint-every", "8", gpus=1) as cluster:
        expected = cluster.clean("writes_files", ranks=1)
        # Or that run's checkpoint, which may still be being written, would be taken for the next one's.
        wait_for(lambda: any(each["event"] == "checkpoint" for each in cluster.events()), "its checkpoint")
        run = cluster.start("writes_files", ranks=1, hold_after="step 13")
        run.await_lines("step 13")
        wait_for(lambda: run.events("checkpoint"), "the checkpoint")
        cluster.process.send_signal(signal.SIGKILL)
        wait_for(lambda: not os.path.exists(f"/proc/{run.pids[0]}"), "the trainer's end")
        wait_for(lambda: not JobFolder(cluster.job_dir).is_live(), "the job's end")
        cluster.resume()
        result = run.wait()
        assert result.succeeded and result.lines == expected and result.named("resumed"), str(result)
