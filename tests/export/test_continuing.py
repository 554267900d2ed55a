"""A script that loads an export with the documented lines gets the bits of the job that never stopped."""

from pathlib import Path

import pytest
import torch

from mulligan.checkpoints.export import Format, assembly
from mulligan.checkpoints.store import open_verified
from tests.harness.cluster import Cluster, wait_for
from tests.harness.tiers import variation


@pytest.fixture(scope="module")
def cluster():
    with Cluster("--checkpoint-every", "4", "--keep-checkpoints", "9", gpus=2) as cluster:
        yield cluster


def export(checkpoint, path, kind=Format.TORCH):
    return assembly.export([open_verified(Path(checkpoint))], None, path, kind)[1:]


def assert_continues(cluster, arguments, path, first, expected, ranks=2):
    result = cluster.run("continued", *arguments, ranks=ranks, environment={"EXPORT": str(path)})
    assert result.succeeded, str(result)
    assert result.lines == [line for line in expected if line[0] == "d" or int(line.split()[1]) >= first]


def run_with_checkpoint(cluster, *arguments):
    run = cluster.start("continued", *arguments, hold_after="digest")
    run.await_lines("digest")
    checkpoint = wait_for(lambda: run.events("checkpoint"), "the checkpoint")[0]
    result = run.wait()
    assert result.succeeded, str(result)
    return checkpoint["path"], result.lines


@variation
def test_a_sharded_job_continues_from_a_distributed_checkpoint(cluster, tmp_path):
    """The fused optimizer steps in the batch that overflows, and `waits` keeps the scheduler behind."""
    arguments = "fsdp", "fused", "waits"
    checkpoint, expected = run_with_checkpoint(cluster, *arguments)
    step, notes = export(checkpoint, tmp_path / "saved.dcp", Format.DCP)
    assert step == 4 and "scheduler_lag" in notes[0] and len(notes) == 2
    assert_continues(cluster, arguments, tmp_path / "saved.dcp", 4, expected)


def test_a_job_that_lost_a_gpu_continues_from_a_torch_file(tmp_path):
    """The host is then in the next step, and has drawn its random numbers."""
    with Cluster(gpus=2) as cluster:
        expected = cluster.clean("continued")
        result = cluster.run("continued", faults=["lost:rank=1,step=4,phase=backward"])
        assert result.named("injected") and not result.succeeded
        step, notes = export(result.named("checkpoint")[-1]["path"], tmp_path / "saved.pt")
        saved = torch.load(tmp_path / "saved.pt")
        assert (step, saved["skipped_steps"], saved["scheduler_lag"]) == (4, 1, [0])
        assert len(notes) == 1 and "data loader's position" in notes[0]
        assert_continues(cluster, (), tmp_path / "saved.pt", 5, expected)


@variation
def test_the_log_of_a_dead_trainer_is_enough(tmp_path):
    with Cluster("--checkpoint-every", "100", "--snapshot-every", "4", gpus=2) as cluster:
        arguments = "fsdp", "waits"
        expected = cluster.clean("continued", *arguments)
        run = cluster.start("continued", *arguments, environment={"DIES": "1 7"})
        checkpoint = wait_for(lambda: run.events("checkpoint"), "the checkpoint")[0]
        assert not run.wait().succeeded
        step, notes = export(checkpoint["path"], tmp_path / "saved.dcp", Format.DCP)
        assert step == 4 and len(notes) == 1
        assert_continues(cluster, arguments, tmp_path / "saved.dcp", 5, expected)


@variation
def test_a_checkpoint_from_between_two_steps_has_the_end_of_the_first(tmp_path):
    with Cluster(gpus=1) as cluster:
        run = cluster.start("continued", "evaluates", ranks=1, hold_after="evaluating")
        run.await_lines("evaluating")
        step, notes = export(cluster.client.checkpoint()["path"], tmp_path / "saved.pt")
        assert step == 4 and "between two optimizer steps" in notes[0]
        expected = [line for line in run.wait().lines if not line.startswith("evaluating")]
        assert_continues(cluster, (), tmp_path / "saved.pt", 5, expected, ranks=1)
