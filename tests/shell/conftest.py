import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from mulligan.job import journal

PROGRAM = [sys.executable, str(Path(__file__).with_name("fake_node.py"))]
TIMEOUT = 60


class Node:
    """Runs `mulligan` with a job index of its own, and knows every process that came of it."""

    def __init__(self, folder):
        self.folder = folder
        self.job_dir = folder / "job"
        self.environment = {**os.environ, "XDG_RUNTIME_DIR": str(folder)}
        self.environment.pop("CUDA_VISIBLE_DEVICES", None)
        self.started = []

    def start(self, *arguments, env=None, prefix=(), **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            [*prefix, *PROGRAM, *map(str, arguments)],
            env=self.environment | (env or {}),
            cwd=self.folder,
            text=True,
            start_new_session=True,
            **pipes | options,
        )
        self.started.append(process)
        return process

    def call(self, *arguments, input="", **options):
        process = self.start(*arguments, **options)
        out, err = process.communicate(input, timeout=TIMEOUT)
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    def start_job(self, script="echo ready; exec cat", flags=(), **options):
        """Returns once the script has printed `ready`. The usual one ends when its input is closed."""
        job = self.start("run", "--job-dir", self.job_dir, *flags, "--", "sh", "-c", script, **options)
        assert job.stdout.readline() == "ready\n", job.stderr.read()
        return job

    def entries(self):
        path = self.job_dir / "journal.jsonl"
        return {entry["event"]: entry for entry in journal.read(path)} if path.exists() else {}

    def processes(self):
        mark = f"XDG_RUNTIME_DIR={self.folder}".encode()
        found = []
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if mark in (path / "environ").read_bytes().split(b"\0"):
                    found.append(int(path.name))
        return found

    @staticmethod
    def wait_until(condition):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            assert time.monotonic() < deadline, "timed out"
            time.sleep(0.01)


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path)
    yield node
    for pid in node.processes():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    for process in node.started:
        with process:
            pass
