"""`launch.scheduler` against the variables and the scontrol of the real Slurm."""

import json
import sys

from tests.harness.cluster import wait_for
from tests.harness.slurm import cluster
from tests.harness.tiers import variation

PROBE = """
import dataclasses, json, os, socket, sys
from mulligan.launch import scheduler
found = scheduler.defaults(os.environ, ["train.py"])
if sys.argv[1] == "requeue":
    sys.exit(None if found.is_requeued else scheduler.requeue(os.environ))
facts = {**dataclasses.asdict(found), "place": sys.argv[1], "host": socket.gethostname()}
os.write(1, json.dumps(facts).encode() + b"\\n")
"""
SCRIPT = f"""#!/bin/sh
{sys.executable} probe.py script
srun {sys.executable} probe.py step
srun {sys.executable} probe.py requeue
"""
CANCELLED = """
import os, pathlib, signal
from mulligan.launch import scheduler
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
pathlib.Path("ready").touch()
signal.sigwait([signal.SIGTERM])
pathlib.Path("answer").write_text(str(scheduler.requeue(os.environ)))
"""


@variation
def test_tasks_agree_on_their_job_before_and_after_a_requeue():
    with cluster(2) as slurm:
        (slurm.folder / "probe.py").write_text(PROBE)
        (slurm.folder / "script").write_text(SCRIPT)
        job = slurm.submit("--nodes=2", "--ntasks-per-node=2", "--open-mode=append", "script")
        assert slurm.wait(job)["JobState"] == "COMPLETED", slurm.output(job)
        seen = [json.loads(line) for line in slurm.output(job).splitlines() if line.startswith("{")]
        shell = json.loads(slurm.call("salloc", "--nodes=2", sys.executable, "probe.py", "shell"))

    assert len({each["job"] for each in seen}) == 1 and shell["job"] != seen[0]["job"]
    alone = [shell, *(each for each in seen if each["place"] == "script")]
    assert [(each["nnodes"], each["coordinator"]) for each in alone] == [(1, None)] * 3
    for is_requeued in (False, True):
        tasks = [each for each in seen if each["place"] == "step" and each["is_requeued"] == is_requeued]
        tasks.sort(key=lambda each: each["node_rank"])
        assert [(each["node_rank"], each["nnodes"]) for each in tasks] == [(rank, 4) for rank in range(4)]
        (coordinator,) = {each["coordinator"] for each in tasks}
        assert coordinator.startswith(f"{tasks[0]['host']}:")


@variation
def test_a_cancelled_job_is_not_requeued():
    with cluster(1) as slurm:
        (slurm.folder / "probe.py").write_text(CANCELLED)
        job = slurm.submit("--requeue", "--wrap", f"srun {sys.executable} probe.py")
        wait_for((slurm.folder / "ready").exists, "the task to start")
        slurm.call("scancel", job)
        assert slurm.wait(job)["JobState"] == "CANCELLED"
        assert (slurm.folder / "answer").read_text() == "Slurm is already ending the job"
