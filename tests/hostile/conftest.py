import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from mulligan.job_folder import JobFolder
from mulligan.rpc.client import Client
from tests.harness.cluster import TIMEOUT, script_path
from tests.harness.shell import Shell


class SmallJob(Shell):
    """With no umask, and in a folder that all can enter, only what Mulligan does keeps anyone out."""

    def __init__(self, folder):
        super().__init__(folder)
        folder.chmod(0o755)
        self.job_dir = folder / "job"
        self.journal = JobFolder(self.job_dir).journal
        self.client = Client(JobFolder(self.job_dir), timeout=TIMEOUT)

    def launch(self, *flags, script="one_buffer"):
        command = "--job-dir", self.job_dir, *flags, "--", sys.executable, script_path(script)
        self.process = self.start("run", "--sim-gpus", 2, *command, stdin=subprocess.PIPE, umask=0)

    def begin(self, *flags, script="one_buffer"):
        self.launch(*flags, script=script)
        assert self.process.stdout.readline() == "ready\n", self.process.stderr.read()

    def finish(self):
        out, said = self.process.communicate(timeout=TIMEOUT)
        assert (self.process.returncode, out) == (0, "secret\n") and "Traceback" not in said, said


@pytest.fixture
def job():
    with tempfile.TemporaryDirectory(prefix="mulligan-test-") as folder:
        yield (job := SmallJob(Path(folder)))
        job.end_leftovers()
