"""Sends a job that was warned of pre-emption back to Slurm's queue, and finds its checkpoint afterwards."""

import os
from pathlib import Path

from mulligan.errors import MulliganError, Suspended, say
from mulligan.job import job_folder
from mulligan.launch import scheduler


def has_checkpoint(job_dir: Path, job: str | None) -> bool:
    """Every node reads the first one's journal, so that all of them resume or none does."""
    from mulligan.job import journal

    try:
        entries = journal.read(job_folder.find(job_dir).journal)
    except (MulliganError, OSError):
        return False
    return any(entry["event"] == "checkpoint" for entry in entries) and entries[0].get("job") == job


def after(status: int, folder: job_folder.JobFolder) -> int:
    """Slurm takes the status of a suspended job for a failure, and would not start it again."""
    if status == Suspended.status and _was_warned(folder) and (reason := scheduler.requeue(os.environ)):
        say(f"the job is not requeued: {reason}")
    return status


def _was_warned(folder: job_folder.JobFolder) -> bool:
    """One that `mulligan suspend` ended is meant to stay so."""
    from mulligan.job import journal

    entries = journal.last_run(journal.read(folder.journal))
    return any(entry["event"] == "suspended" and entry["reason"].startswith("on SIG") for entry in entries)
