"""One torchrun job, suspended and resumed again and again, as a user would do it."""

import contextlib
import json
import os
import pty
import signal
import stat
import subprocess
import sys

import pytest
import torch

from tests.harness.cluster import TIMEOUT, script_path, wait_for
from tests.harness.shell import TWO_RANKS, Shell

RESUMABLE = 75
COMMAND = [*TWO_RANKS, script_path("paced")]


def results(text):
    return sorted(line.strip() for line in text.splitlines() if line.startswith(("step ", "digest ")))


def logs(folder):
    return [(folder / f"log.{rank}").read_text() for rank in range(2)]


def await_step(shell, job, step):
    def reached():
        assert job.poll() is None, job.stderr.read()
        with contextlib.suppress(FileNotFoundError):
            return all(len(log.splitlines()) > step for log in logs(shell.folder))

    wait_for(reached, f"step {step}")


def end(job):
    out, err = job.communicate(timeout=TIMEOUT)
    assert "Traceback" not in err, err
    return job.returncode, out, err


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    shell.environment["STEPS"] = "12"
    yield shell
    assert not shell.end_leftovers()


def test_to_a_file_then_a_pipe_then_a_terminal_and_back_past_a_damaged_checkpoint(shell):
    folder = shell.folder
    shell.environment["SAVE"] = "1"
    clean = shell.call("run", "--sim-gpus", 2, "--", *COMMAND)
    expected, expected_logs = results(clean.stdout), logs(folder)
    assert clean.returncode == 0 and len(expected) == 26, clean.stderr
    for path in folder.glob("log.*"):
        path.unlink()
    del shell.environment["SAVE"]
    shell.environment["PAUSES"] = "3 6"

    with open(folder / "out", "w") as file:
        flags = "--sim-gpus", 2, "--job-dir", "job", "--checkpoint-on", "USR1"
        job = shell.start("run", *flags, "--", *COMMAND, stdout=file)
    await_step(shell, job, 3)
    (first,) = shell.json("suspend")
    code, _, said = end(job)
    assert code == RESUMABLE and "mulligan resume --job-dir" in said and first["step"] == 4
    assert not shell.processes()
    paths = [folder / "job/checkpoints", *(folder / "job/checkpoints").rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}
    assert subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=first["path"]).returncode == 0

    assert shell.call("export", "-o", "exported.pt").returncode == 0
    exported, own = (torch.load(folder / name, map_location="cpu") for name in ("exported.pt", "own-4.pt"))
    assert exported["step"] == 4
    assert exported["optimizer"]["param_groups"] == own["optimizer"]["param_groups"]
    torch.testing.assert_close(exported["model"], dict(own["model"]), rtol=0, atol=0)
    torch.testing.assert_close(exported["optimizer"]["state"], own["optimizer"]["state"], rtol=0, atol=0)

    (folder / "go-3").touch()
    job = shell.start("resume")
    await_step(shell, job, 6)
    assert "still running" in shell.call("resume").stderr
    os.killpg(job.pid, signal.SIGUSR1)  # as a scheduler warns every process
    code, piped, said = end(job)
    assert code == RESUMABLE, said

    (folder / "go-6").touch()
    controller, terminal = pty.openpty()
    job = shell.start("resume", "--job-dir", "job", stdin=terminal, stdout=terminal)
    os.close(terminal)
    code, _, said = end(job)
    shown = b""
    with contextlib.suppress(OSError):
        while data := os.read(controller, 1 << 16):
            shown += data
    os.close(controller)
    assert code == 0, said
    assert results((folder / "out").read_text() + piped + shown.decode()) == expected
    assert logs(folder) == expected_logs
    events = [entry["event"] for entry in shell.json("events")]
    assert (events.count("suspended"), events.count("resumed"), events[-1]) == (2, 2, "finished")

    # The logs have now grown past both checkpoints.
    stripes = sorted(folder.glob("job/checkpoints/checkpoint-000002/device/000002-*.bin"))
    for device in stripes[:2]:  # which is more than parity makes up for
        with open(device, "r+b") as file:
            byte = file.read(1)
            os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), 0)
    again = shell.call("resume", "--inject", "sticky:rank=0,step=9")
    assert again.returncode == 0 and f"{device} does not match its checksum" in again.stderr, again.stderr
    assert "recovered" in again.stderr
    assert results((folder / "out").read_text() + again.stdout) == expected
    assert logs(folder) == expected_logs
    assert json.loads(shell.call("status", "--json").stdout)["exit_code"] == 0


def test_a_rewind_takes_the_input_back_too_and_a_killed_helper_causes_none(shell):
    (shell.folder / "data").write_text("1\n2\n3\n4\n5\n6\n7\n")
    flags = "--sim-gpus", 1, "--checkpoint-every", 4, "--inject", "trainer:step=6"
    with open(shell.folder / "data") as data:
        job = shell.call("run", *flags, "--", sys.executable, script_path("reads_its_input"), stdin=data)
    assert job.returncode == 0 and job.stderr.count("goes back") == 1 and "helper -9" in job.stdout, (
        job.stderr
    )
    lines = [line for line in job.stdout.splitlines() if line.startswith("step")]
    assert len(lines) > 7 and len(set(lines)) == 7
