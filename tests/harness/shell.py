"""Runs `mulligan` as a user types it, with a job index of its own."""

import contextlib
import json
import os
import signal
import subprocess
import textwrap
from pathlib import Path

from tests.harness import ordinary_user
from tests.harness.cluster import MULLIGAN, TIMEOUT

TORCHRUN = [str(Path(MULLIGAN).with_name("torchrun")), "--standalone", "--local-addr", "127.0.0.1"]
TWO_RANKS = [*TORCHRUN, "--nproc-per-node", "2"]
# The user's own sitecustomize. It stops each rank after step 5, until the test has opened a FIFO.
HOLD = """
    import os, sys
    class Output:
        def write(self, text):
            os.write(1, text.encode())
            if text.startswith("step 5 ") and os.path.exists("hold"):
                open("hold").close()
        def flush(self):
            pass
    sys.stdout = Output()
"""


class Shell:
    def __init__(self, folder, unprivileged=False):
        self.folder = folder
        self._prefix = ordinary_user.prefix(folder) if unprivileged else []
        self.environment = {**os.environ, "XDG_RUNTIME_DIR": str(folder), "OMP_NUM_THREADS": "1"}

    def start(self, *arguments, program=(MULLIGAN,), **streams):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        command = [*self._prefix, *program, *map(str, arguments)]
        return subprocess.Popen(
            command,
            env=self.environment,
            cwd=self.folder,
            text=True,
            start_new_session=True,
            **pipes | streams,
        )

    def call(self, *arguments, **options):
        process = self.start(*arguments, **options)
        out, err = process.communicate(timeout=TIMEOUT)
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    def json(self, *arguments):
        return [json.loads(line) for line in self.call(*arguments, "--json").stdout.splitlines()]

    def hold_after_step_5(self):
        (self.folder / "sitecustomize.py").write_text(textwrap.dedent(HOLD))
        os.mkfifo(self.folder / "hold")
        self.environment["PYTHONPATH"] = str(self.folder)

    def processes(self):
        found, mark = [], f"XDG_RUNTIME_DIR={self.folder}".encode()
        for path in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if mark in (path / "environ").read_bytes().split(b"\0"):
                    found.append(int(path.name))
        return found

    def end_leftovers(self):
        left = self.processes()
        for pid in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return left
