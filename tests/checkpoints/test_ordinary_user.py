"""Whole checkpoints of a torchrun job, for a user with no privileges."""

import json
import os
import shutil
import signal
import socket
import sys

import pytest

from tests.checkpoints.test_suspend import RESUMABLE, end, logs, results
from tests.harness.cluster import TIMEOUT, script_path, wait_for
from tests.harness.ordinary_user import GID, IS_ROOT, OTHER_GROUP, UID, give
from tests.harness.shell import TWO_RANKS, Shell

RUN = "run", "--sim-gpus", 2, "--job-dir", "job", "--", *TWO_RANKS, script_path("neighbourly")


class Server:
    """Outside the job."""

    def __init__(self, listener):
        self._listener = listener
        listener.setblocking(False)

    def hear(self, step, job=None):
        """What both ranks say at that step. At each step, they must be the user and have no capabilities."""
        heard = []

        def is_complete():
            try:
                connection, _ = self._listener.accept()
            except BlockingIOError:
                assert job and job.poll() is None, job and job.stderr.read()
                return False
            with connection, connection.makefile() as text:
                facts = json.load(text)
            assert facts["ids"] == [UID, GID, UID, 0, 0, 0]
            heard.extend([facts] * (facts["step"] == step))
            return len(heard) == 2

        wait_for(is_complete, f"step {step}")
        return heard


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path, unprivileged=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        shell.server = Server(listener)
        shell.environment.update(STEPS="10", SERVER=str(listener.getsockname()[1]))
        yield shell
    assert not shell.end_leftovers()


def check_reachable(ranks):
    for rank in ranks:
        with socket.create_connection(("127.0.0.1", rank["port"]), TIMEOUT) as visitor:
            assert visitor.recv(5, socket.MSG_WAITALL) == b"hello"


def test_a_job_with_ddp_and_fsdp_is_suspended_resumed_and_rewound(shell):
    folder, server = shell.folder, shell.server
    shell.environment["MULLIGAN_USER_NAMESPACE"] = "0"
    clean = shell.call(*RUN)
    expected, expected_logs = results(clean.stdout), logs(folder)
    assert clean.returncode == 0 and len(expected) == 22, clean.stderr
    assert "MULLIGAN_USER_NAMESPACE=0" in clean.stderr.partition("\n")[0]
    assert {rank["namespace"] for rank in server.hear(9)} == {os.readlink("/proc/self/ns/user")}
    for path in folder.glob("log.*"):
        path.unlink()

    del shell.environment["MULLIGAN_USER_NAMESPACE"]
    shell.environment["PAUSES"] = "2 4 7"
    job = shell.start(*RUN)
    check_reachable(server.hear(2, job))
    assert shell.call("suspend").returncode == 0
    code, before, said = end(job)
    assert code == RESUMABLE and said.startswith("mulligan: this user gets whole checkpoints"), said
    assert not shell.processes()

    (folder / "go-2").touch()
    job = shell.start("resume")
    check_reachable(server.hear(4, job))
    assert shell.json("checkpoint")[0]["step"] == 5
    (folder / "go-4").touch()
    server.hear(7, job)
    (status,) = shell.json("status")
    os.kill(status["ranks"][1]["trainer_pid"], signal.SIGKILL)
    check_reachable(server.hear(7, job))
    (folder / "go-7").touch()
    server.hear(9, job)
    code, after, said = end(job)
    assert code == 0, said
    (rewind,) = (
        entry for entry in shell.json("events") if entry.get("fault") == "trainer" and "source" in entry
    )
    assert rewind["ranks"] == [1]
    assert sorted(set(results(before + after))) == sorted(set(expected))
    assert logs(folder) == expected_logs
    assert {(path.stat().st_uid, path.stat().st_gid) for path in folder.glob("log.*")} == {(UID, GID)}


@pytest.mark.skipif(not IS_ROOT, reason="it takes a second group")
def test_what_a_user_namespace_would_prevent_goes_as_it_does_without_mulligan(shell):
    folder, command = shell.folder, (sys.executable, script_path("outside_work"), OTHER_GROUP)
    shutil.copy("/bin/sh", folder / "ssh")
    give(program := shutil.copy(shutil.which("id"), folder / "set-group-id"))
    os.chown(program, -1, OTHER_GROUP)
    os.chmod(program, 0o2710)
    (folder / "go").touch()
    plain = shell.call(program=map(str, command))
    assert plain.returncode == 0 and plain.stdout.startswith(f"['{OTHER_GROUP}', (7, "), plain
    for name in ("go", "paused"):
        (folder / name).unlink()

    job = shell.start("run", "--sim-gpus=1", "--job-dir=job", "--", *command)
    wait_for(lambda: (folder / "paused").exists() or job.poll() is not None, "the pause")
    shell.call("suspend")
    code, before, said = end(job)
    assert code == RESUMABLE, said
    (folder / "go").touch()
    resumed = shell.call("resume")
    assert before + resumed.stdout == plain.stdout, resumed.stderr
