"""Who may join a job, and how it ends. The commands here use no GPU."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from mulligan.errors import MulliganError
from tests.harness.cluster import MULLIGAN, TIMEOUT, wait_for
from tests.harness.nodes import nodes
from tests.harness.tiers import variation, variations

PLACE = "--nnodes=2", "--coordinator=host0:29501", "--sim-gpus=1"
WAITS = "sh", "-c", "env; echo up; until [ -e go ]; do sleep 0.05; done"


def test_only_the_secret_lets_a_node_in_and_it_is_shown_nowhere(tmp_path):
    with nodes(tmp_path, 2) as job:
        secret = job.environment["MULLIGAN_SECRET"]
        # A node of another job, whose node 0 is not up, must outwait the one that is refused below.
        job.hosts[1].shell("echo 127.0.0.1 secret-host >> /etc/hosts")
        place = "--nnodes=2", "--node-rank=1", "--coordinator=secret-host:29502", "--sim-gpus=1"
        job.launch("early", 1, MULLIGAN, "run", f"--job-dir={tmp_path}/early", *place, "--", *WAITS)
        early = job.processes.pop("early")
        wait_for(lambda: [*tmp_path.glob("early/**/coordinator.sock")], "the early node")
        job.start(0, "run", *PLACE, "--", *WAITS)
        job.environment["MULLIGAN_SECRET"] = secret[::-1]
        job.start(1, "run", *PLACE, "--inject=kill:rank=0,step=1", "--", *WAITS)
        assert job.processes[1].wait() == 1 and "has another secret" in job.said(1), job
        assert [each["event"] for each in job.events(None, rank=1)] == ["started", "stopped", "finished"]
        assert "armed" not in (job.job_dir / "coordinator.jsonl").read_text()

        job.environment["MULLIGAN_SECRET"] = secret
        job.start(1, "run", *PLACE, "--", *WAITS)
        job.until(lambda: job.lines().count("up") == 2, "both commands")
        assert [node["name"] for node in job.client.status()["nodes"]] == ["host0", "host1"]
        lines = [Path(f"/proc/{pid}/cmdline") for host in job.hosts for pid in host.processes()]
        for path in (*lines, *tmp_path.rglob("*")):
            with contextlib.suppress(OSError):
                assert not path.is_file() or secret.encode() not in path.read_bytes(), path

        # Operators' calls reach the coordinator, and its successor. Its refusals come back.
        coordinator = job.client.status()["coordinator_pid"]
        os.kill(coordinator, signal.SIGKILL)
        assert job.client.status()["coordinator_pid"] not in (coordinator, None)
        with pytest.raises(MulliganError, match="rank 7"):
            job.client.read_log(7)

        assert early.poll() is None, job.said("early")
        early.terminate()
        early.wait(TIMEOUT)
        (tmp_path / "go").touch()
        assert job.wait() == {0: 0, 1: 0}, job


@variation
def test_a_command_that_fails_ends_the_job_and_is_named(tmp_path):
    with nodes(tmp_path, 2) as job:
        job.start(0, "run", *PLACE, "--", *WAITS)
        job.start(1, "run", *PLACE, "--", "sh", "-c", "exit 7")
        assert job.wait() == {0: 1, 1: 7}, job
        assert "the command of host1 has exited with status 7" in job.said(0), job


@variation
def test_a_node_that_does_not_fit_is_told_why_and_the_job_waits_for_one_that_does(tmp_path):
    with nodes(tmp_path, 2) as job:
        job.start(0, "run", *PLACE, "--", "true")
        for flag, problem in [("--nnodes=3", "is 3 here and 2 on node 0"), ("--node-timeout=9", "is 9 here")]:
            job.start(1, "run", *PLACE, flag, "--", "true")
            assert job.processes[1].wait() == 1 and problem in job.said(1), job
        job.start(1, "run", *PLACE, "--", "true")
        assert job.wait() == {0: 0, 1: 0}, job


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--nnodes=2 --coordinator=localhost:1", "needs --node-rank"),
        ("--nnodes=2 --node-rank=2 --coordinator=localhost:1", "must be from 0 to 1"),
        *variations(
            ("--nnodes=2 --node-rank=1", "needs --coordinator"),
            ("--nnodes=0", "must be 1 or more"),
            ("--node-rank=1", "add --nnodes"),
            ("--nnodes=2 --node-rank=1 --coordinator=localhost", "must be HOST:PORT"),
            ("--nnodes=2 --node-rank=1 --coordinator=localhost:1 --node-timeout=1500ms", "2 seconds or more"),
            (
                "--nnodes=2 --node-rank=1 --coordinator=localhost:1 --secret-file=none",
                "cannot read the secret",
            ),
        ),
    ],
)
def test_bad_flags_are_refused_by_name(tmp_path, flags, problem):
    words = MULLIGAN, "run", f"--job-dir={tmp_path}/job", "--sim-gpus=1", *flags.split(), "--", "true"
    result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode and problem in result.stderr and "Traceback" not in result.stderr, result


def start_waiting(job, *flags):
    for rank in range(len(job.hosts)):
        job.start(rank, "run", *PLACE, f"--spare-nodes={job.spares}", *flags, "--", *WAITS)
    job.until(lambda: job.lines().count("up") == 2, "both commands")


@variation
def test_nodes_on_one_host_have_the_same_names_in_any_order(tmp_path):
    def names():
        return [node["name"] for node in job.client.status()["nodes"]]

    with nodes(tmp_path, 2) as job:
        for count, (rank, host) in enumerate([(0, 0), (2, 1), (1, 1)], 1):
            job.start(rank, "run", *PLACE, "--spare-nodes=1", "--", *WAITS, host=host)
            job.until(lambda count=count: job.lines() and len(names()) == count, "the node")
        assert names() == ["host0", "host1", "host1/2"]


@variation
def test_a_second_job_at_the_same_address_leaves_the_first_alone(tmp_path):
    with nodes(tmp_path, 2) as job:
        start_waiting(job)
        for host in (0, 1):
            job.launch(2, host, MULLIGAN, "run", "--job-dir=other", "--node-rank=0", *PLACE, "--", "true")
            assert job.processes[2].wait(TIMEOUT) == 1, job
        assert job.said(2).count("choose another with --coordinator") == 2, job
        job.launch(2, 1, MULLIGAN, "run", "--job-dir=other", "--node-rank=1", *PLACE, "--", "true")
        job.until(lambda: "stands by as a spare" in job.said(2), "its word")
        (tmp_path / "go").touch()
        assert job.wait() == {0: 0, 1: 0, 2: 0} and not job.events("node_lost"), job


@variation
def test_a_node_that_has_outlived_node_0_does_not_join_its_next_run(tmp_path):
    """Under Slurm both runs have one name."""
    with nodes(tmp_path, 2) as job:
        job.environment["SLURM_JOB_ID"] = "7"
        start_waiting(job)
        job.hosts[0].kill()
        job.start(0, "run", *PLACE, "--", *WAITS)
        assert job.processes[1].wait(TIMEOUT) == 1 and "node 0 has been started again" in job.said(1), job
        job.start(1, "run", *PLACE, "--", *WAITS)
        (tmp_path / "go").touch()
        assert job.wait() == {0: 0, 1: 0} and job.lines().count("up") == 4, job


@variation
def test_the_next_coordinator_is_not_misled_by_a_damaged_journal(tmp_path):
    with nodes(tmp_path, 2, spares=1) as job:
        start_waiting(job, "--node-timeout=20", "--inject=kill:rank=1,step=1")
        job.until(lambda: len(job.client.status()["nodes"]) == 3, "the spare")
        path, before = job.job_dir / "coordinator.jsonl", job.client.status()["nodes"]
        damages = [
            lambda text: text.replace('"seat": 1', '"seat": 0'),
            lambda text: text.replace("kill:", "kil:"),
            lambda text: text.replace('"format": 1', '"format": 9'),
            lambda text: text + '{"event": "odd", "time": 1, "self": 1}\n',
            lambda text: "",
        ]
        for count, damage in enumerate(damages, 1):
            whole = path.read_text()
            path.write_text(damage(whole))
            os.kill(job.client.status()["coordinator_pid"], signal.SIGKILL)
            job.await_event("coordinator_restarted", count)
            job.until(lambda: job.client.status()["nodes"] == before, "all nodes in their places")
            assert path.read_text().startswith(whole) and job.said(0).count("was damaged") == count, job
        (tmp_path / "go").touch()
        assert job.wait() == {0: 0, 1: 0, 2: 0}, job


@variation
def test_a_spare_does_not_report_success_for_a_job_that_has_failed(tmp_path):
    with nodes(tmp_path, 2, spares=1) as job:
        for rank in range(3):
            job.start(rank, "run", *PLACE, "--spare-nodes=1", "--", *WAITS[:2], f"{WAITS[2]}; exit 7")
        job.until(lambda: job.lines() and len(job.client.status()["nodes"]) == 3, "the spare")
        (tmp_path / "go").touch()
        assert job.wait() == {0: 7, 1: 7, 2: 7} and "has exited with status 7" in job.said(2), job


@variation
def test_a_job_that_is_stopped_as_a_whole_loses_no_node(tmp_path):
    """As by `scontrol suspend`."""
    with nodes(tmp_path, 2) as job:
        start_waiting(job, "--node-timeout=12")
        pids = [pid for host in job.hosts for pid in host.processes()]
        for number, seconds in (signal.SIGSTOP, 17), (signal.SIGCONT, 4):
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
            time.sleep(seconds)
        (tmp_path / "go").touch()
        assert job.wait() == {0: 0, 1: 0}, job
        (only_line,) = (job.said(0) + job.said(1)).splitlines()
        assert "no process used a GPU" in only_line, job


@variation
def test_nodes_with_job_folders_of_their_own_resume_from_them(tmp_path):
    def start(command, *arguments):
        for rank, folder in enumerate(["job", "other"]):
            job.launch(
                rank, rank, MULLIGAN, command, f"--job-dir={folder}", f"--node-rank={rank}", *arguments
            )

    with nodes(tmp_path, 2) as job:
        start("run", *PLACE, "--", *WAITS)
        job.until(lambda: job.lines().count("up") == 2, "both commands")
        job.client.suspend()
        assert job.wait() == {0: 75, 1: 75}, job
        (tmp_path / "go").touch()
        start("resume")
        assert job.processes[1].wait(TIMEOUT) == 0 and job.wait() == {0: 0, 1: 0}, job
        for rank in (0, 1):
            job.launch(rank, rank, MULLIGAN, "resume", f"--node-rank={rank}")
        assert job.wait() == {0: 0, 1: 0} and not list(tmp_path.glob("*/node-1/node-1")), job

        os.chown(tmp_path / "other/node-1", 65534, 65534)
        job.resume()
        assert job.wait() == {0: 1, 1: 1} and "belongs to another user here" in job.said(1), job
