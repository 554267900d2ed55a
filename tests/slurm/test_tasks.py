"""One Slurm task for each GPU, with no torchrun."""

from mulligan.job import journal
from tests.harness.cluster import GPT
from tests.harness.slurm import cluster
from tests.harness.tiers import variation

SCRIPT = f"""#!/bin/sh
export MASTER_ADDR=host0 MASTER_PORT=29500 WORLD_SIZE=$SLURM_NTASKS
srun mulligan run --job-dir job-$SLURM_JOB_ID --sim-gpus 2 "$@" -- \\
    sh -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec python {GPT}'
"""


@variation
def test_tasks_on_two_hosts_form_one_job_and_recover():
    def lines(*flags):
        job = slurm.submit("--nodes=2", "--ntasks-per-node=2", "script", *flags)
        assert slurm.wait(job)["JobState"] == "COMPLETED", slurm.output(job)
        return job, {line for line in slurm.output(job).splitlines() if line.startswith(("step ", "digest "))}

    with cluster(2) as slurm:
        slurm.environment["MULLIGAN_SIM_NETWORK"] = "1"
        (slurm.folder / "script").write_text(SCRIPT)
        _, expected = lines()
        assert sum(line.startswith("digest ") for line in expected) == 4
        faults = "--inject=sticky:rank=3,step=3,phase=backward", "--inject=trainer:rank=1,step=9"
        job, seen = lines("--checkpoint-every=6", *faults)
        assert seen == expected, slurm.output(job)
        entries = journal.read(slurm.folder / f"job-{job}/journal.jsonl")
        recoveries = [(each["fault"], each["ranks"]) for each in entries if each["event"] == "recovered"]
        assert recoveries == [("sticky", [3]), ("trainer", [1])], slurm.output(job)
