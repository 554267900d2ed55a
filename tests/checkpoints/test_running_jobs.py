"""Moves, and checkpoints that cannot be taken. The job must come through all of them unharmed."""

import os
import subprocess
from pathlib import Path

import pytest

from mulligan.checkpoints.store import Choice, Store, open_verified
from mulligan.errors import MulliganError
from mulligan.job import journal
from tests.harness.cluster import MULLIGAN, TIMEOUT, Cluster, wait_for
from tests.harness.shell import Shell


@pytest.fixture(scope="module")
def cluster():
    with Cluster("--spare-gpus", "1", gpus=2) as cluster:
        yield cluster


@pytest.mark.parametrize(("script", "ranks"), [("batch_norm", 2), ("no_optimizer", 1)])
def test_a_rank_moves_there_and_back(cluster, script, ranks):
    expected = cluster.clean(script, ranks=ranks)
    run = cluster.start(script, ranks=ranks, hold_after="step 3")
    run.await_lines("step 3")
    before = run.rank(0)
    assert cluster.client.migrate(0, 2)["old_gpu"] == 0
    after = run.rank(0)
    assert (after["gpu"], after["trainer_pid"]) == (2, before["trainer_pid"])
    assert not os.path.exists(f"/proc/{before['proxy_pid']}")
    for rank, gpu, reason in [(0, 2, "in use by rank 0"), (0, 9, "is not the job's"), (5, 0, "no rank 5")]:
        with pytest.raises(MulliganError, match=reason):
            cluster.client.migrate(rank, gpu)
    assert cluster.client.migrate(0)["gpu"] == 0
    result = run.wait()
    assert result.lines == expected and len(result.named("migrated")) == 2 and not result.recoveries, str(
        result
    )


def test_with_no_checkpoint_a_killed_trainer_fails_the_job_as_usual(cluster):
    result = cluster.run("plain", faults=["trainer:rank=1,step=3"])
    assert result.codes == [-9, -9] and result.said.count("no checkpoint to go back to") == 1, str(result)


class Idle:
    """A job that uses no GPU, whose checkpoints are small and go to a disk of 48 MiB."""

    SCRIPT = 'mount -t tmpfs -o size=48m disk "$0" && exec "$@"'

    def __init__(self, folder, environment=None):
        self.job_dir, self.disk = folder / "job", folder / "disk"
        self.disk.mkdir()
        flags = "--sim-gpus", "1", "--job-dir", self.job_dir, "--checkpoint-dir", self.disk
        self.process = subprocess.Popen(
            ["unshare", "-m", "sh", "-c", self.SCRIPT, self.disk, MULLIGAN, "run", *flags, "--", "cat"],
            env={**os.environ, "XDG_RUNTIME_DIR": str(folder), **(environment or {})},
            text=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        )
        self.assert_alive()
        self.disk = Path(f"/proc/{self.process.pid}/root{self.disk}")

    def assert_alive(self):
        print("hello", file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "hello\n"

    def call(self, command):
        return subprocess.run(
            [MULLIGAN, command, "--job-dir", self.job_dir], capture_output=True, text=True, timeout=TIMEOUT
        )

    def finish(self):
        _, said = self.process.communicate(timeout=TIMEOUT)
        assert self.process.returncode == 0 and "Traceback" not in said, said
        return said


def test_a_full_disk_costs_neither_the_job_nor_the_last_checkpoint(tmp_path):
    job = Idle(tmp_path)
    assert job.call("checkpoint").returncode == 0
    with pytest.raises(OSError, match="No space"):
        (job.disk / "filler").write_bytes(bytes(48 << 20))
    for command in ("checkpoint", "suspend"):
        refused = job.call(command)
        assert refused.returncode == 1 and "No space left" in refused.stderr, refused.stderr
        assert str(tmp_path / "disk") in refused.stderr
        job.assert_alive()
    assert Store(job.disk).choose() == Choice(open_verified(job.disk / "checkpoint-000001"), {})
    job.finish()


def test_without_criu_the_job_runs_and_is_told_what_it_lacks(tmp_path):
    job = Idle(tmp_path, {"MULLIGAN_CRIU": "/bin/false"})
    refused = job.call("suspend")
    assert refused.returncode == 1 and "CRIU" in refused.stderr
    job.assert_alive()
    assert "a killed trainer or a lost GPU with no spare ends the job" in job.finish()


def test_a_job_whose_session_has_no_leader_in_sight_is_saved_and_gets_ctrl_c(tmp_path):
    """In a new PID namespace the session is 0, as it is for whatever init has started."""
    inside = """
        "$0" run --sim-gpus 1 --job-dir job -- sh -c 'echo >ready; exec sleep 600' &
        read _ <ready && "$0" suspend --job-dir job >&2; wait $!; echo $?
        exec "$0" resume --job-dir job
    """
    os.mkfifo(tmp_path / "ready")
    shell = Shell(tmp_path)
    keyboard, terminal = os.openpty()
    # A shell that starts a job in the background has it ignore Ctrl-C, but `run` undoes that.
    program = "setsid", "--ctty", "unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", inside
    job = subprocess.Popen(
        [*program, MULLIGAN], cwd=tmp_path, env=shell.environment, stdin=terminal, stdout=subprocess.PIPE
    )
    try:
        assert job.stdout.readline() == b"75\n"
        wait_for(lambda: b'"resumed"' in (tmp_path / "job/journal.jsonl").read_bytes(), "the job to resume")
        os.write(keyboard, b"\x03")
        job.communicate(timeout=TIMEOUT)
        assert list(journal.read(tmp_path / "job/journal.jsonl"))[-1]["exit_code"] == 130
    finally:
        os.close(keyboard)
        os.close(terminal)
        assert not shell.end_leftovers()
