"""examples/slurm.sbatch under the real Slurm, which gives its nodes to a more urgent job."""

import os
import textwrap

import pytest

from mulligan.job import journal
from tests.harness.cluster import ROOT, wait_for
from tests.harness.shell import HOLD
from tests.harness.slurm import cluster
from tests.harness.tiers import variation, variations

THREE_NODES = pytest.param(3, 1, marks=variation)


def results(slurm, job):
    assert slurm.wait(job)["JobState"] == "COMPLETED", slurm.output(job)
    return sorted(line for line in slurm.output(job).splitlines() if line.startswith(("step ", "digest ")))


def events(slurm, job, name):
    paths = (slurm.folder / f"job-{job}").glob("journal*.jsonl")
    return [entry for path in paths for entry in journal.read(path) if entry["event"] == name]


def preempt_after_step_5(slurm, gpus_per_node, periodic):
    """Returns the job, and the lines of the urgent one, which is the same training with no interruption."""
    nodes, hold = len(slurm.hosts), slurm.folder / "hold"
    # The later flag stands, and spares a job the checkpoint that nothing would read.
    flags, rarely = f"--sim-gpus {gpus_per_node}", " --checkpoint-every 1000"
    slurm.environment |= {
        "NODES": str(nodes),
        "MULLIGAN_FLAGS": flags if periodic else flags + rarely,
        "MULLIGAN_SIM_NETWORK": str(int(nodes > 1)),
        "PYTHONPATH": str(slurm.folder),
    }
    (slurm.folder / "examples").symlink_to(ROOT / "examples")
    (slurm.folder / "sitecustomize.py").write_text(textwrap.dedent(HOLD))
    os.mkfifo(hold)
    job = slurm.types("sbatch --nodes $NODES examples/slurm.sbatch examples/gpt.py").split()[-1]

    def is_held():
        assert not slurm.has_ended(job), slurm.output(job)
        return slurm.output(job).count("step 5 rank") == nodes * gpus_per_node

    wait_for(is_held, "step 5")
    wait_for(lambda: not periodic or events(slurm, job, "checkpoint"), "a checkpoint")
    slurm.environment["MULLIGAN_FLAGS"] = flags + rarely
    del slurm.environment["PYTHONPATH"]
    training = f"--nodes={nodes}", "examples/slurm.sbatch", "examples/gpt.py"
    urgent = slurm.submit("--partition=high", "--exclusive", *training)
    wait_for(lambda: is_held() and slurm.show(urgent)["JobState"] != "PENDING", "the urgent job to start")
    hold.unlink()
    hold.touch()
    expected = results(slurm, urgent)
    assert sum(line.startswith("digest ") for line in expected) == nodes * gpus_per_node
    assert slurm.wait(job)["Restarts"] == "1", slurm.output(job)
    return job, expected


@pytest.mark.parametrize(("nodes", "gpus_per_node"), [(1, 1), *variations((1, 2)), THREE_NODES])
def test_a_job_that_is_warned_repeats_nothing(nodes, gpus_per_node):
    with cluster(nodes, grace_time=600, SlurmctldParameters="preempt_send_user_signal") as slurm:
        job, expected = preempt_after_step_5(slurm, gpus_per_node, periodic=False)
        assert results(slurm, job) == expected, slurm.output(job)
        assert [entry["reason"] for entry in events(slurm, job, "suspended")] == ["on SIGUSR1"]
        assert [entry["step"] for entry in events(slurm, job, "resumed")] == [6]


@variation
@pytest.mark.parametrize(("nodes", "gpus_per_node"), [(1, 2), THREE_NODES])
def test_a_job_that_gets_only_sigterm_goes_back_to_its_last_checkpoint(nodes, gpus_per_node):
    with cluster(nodes) as slurm:
        job, expected = preempt_after_step_5(slurm, gpus_per_node, periodic=True)
        assert set(results(slurm, job)) == set(expected), slurm.output(job)
        assert events(slurm, job, "resumed"), slurm.output(job)
