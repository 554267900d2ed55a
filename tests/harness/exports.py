"""Compares an export with the state that a fault-free run of scripts/keeps_its_state.py has saved itself."""

import contextlib
import functools
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from mulligan.checkpoints.export import Format
from mulligan.cli.saved_job import SavedJob
from tests.harness.cluster import Cluster

SCRIPT = "keeps_its_state"
NO_CRIU = {"MULLIGAN_CRIU": "/nonexistent"}


class FaultFree(NamedTuple):
    lines: list
    states: dict

    def step_of(self, file):
        """Of an export that has that step's bits."""
        exported = torch.load(file)
        found = dict(exported["model"]), exported["optimizer"]["state"]
        torch.testing.assert_close(found, self.states[exported["step"]], rtol=0, atol=0)
        return exported["step"]

    def exported_step(self, job_dir):
        """From a copy, since the job may have run as another user."""
        with tempfile.TemporaryDirectory() as folder:
            copy = shutil.copytree(job_dir / "checkpoints", Path(folder, "checkpoints"))
            SavedJob(None, copy).export(None, file := Path(folder, "exported.pt"), Format.TORCH)
            return self.step_of(file)


@contextlib.contextmanager
def fault_free_runs(**variables):
    """Gives a function of the layout and the number of ranks."""

    @functools.cache
    def run(layout, ranks=2):
        with tempfile.TemporaryDirectory() as folder:
            result = cluster.run(SCRIPT, layout, ranks=ranks, environment={"KEEP": folder})
            assert result.succeeded and not result.named("fault"), str(result)
            return FaultFree(
                result.lines, {int(path.stem): torch.load(path) for path in Path(folder).iterdir()}
            )

    with Cluster(gpus=4, environment=variables) as cluster:
        yield run
