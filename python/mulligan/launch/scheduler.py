"""What Slurm's and torchrun's variables say about a job. One `mulligan run` counts as one node."""

import hashlib
import os
import re
import signal
import subprocess
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mulligan import job_folder
from mulligan.errors import MulliganError, Suspended, UsageError, say
from mulligan.job import history, journal

# Below torchrun's 29400 and 29500, Kubernetes' node ports and Linux's ephemeral ones.
_PORTS = range(20000, 29000)
# From here up, step ids stand for the batch script, salloc's shell and ssh sessions.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_REQUEUE_SECONDS = 15
_ENDING = "Slurm is already ending the job"
# The options and variables by which launchers find each other differ between tasks, or after a requeue.
_PLACEMENT = re.compile(
    r"(?<!\S)(?:--|PET_|(?=\w+=))"
    r"(?:(?:node.|machine.|local.)?rank|(?:master|main.process|local).(?:addr|ip|port)"
    r"|rdzv.(?:endpoint|id|conf)|dist.url|init.method|hostfile)[= ]\S* ?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Defaults:
    nnodes: int | None = None
    node_rank: int | None = None
    coordinator: str | None = None
    """HOST:PORT."""
    job: str | None = None
    """A file name that all tasks and requeues share, and no other job, array task or command has."""
    is_requeued: bool = False
    counts_spares: bool = field(default=False, compare=False)
    """`nnodes` is the number of tasks, of which spare nodes are some."""
    tasks_per_host: int = field(default=1, compare=False)
    """They share its memory."""


def defaults(environment: Mapping[str, str], command: Sequence[str]) -> Defaults:
    """A step of several tasks outranks torchrun's variables, which outrank the rest of Slurm's."""
    job = _slurm_job(environment)
    if job is None:
        return _from_torchrun(environment)
    found = _from_step(environment, job) or _from_torchrun(environment)
    if found == Defaults():
        found = Defaults(nnodes=1, node_rank=0)
    # Not the step's id, which shifts if a requeued script skips the steps that it has finished.
    words = [environment.get("SLURM_CLUSTER_NAME", ""), _PLACEMENT.sub("", " ".join(command)).strip()]
    digest = hashlib.sha256(ascii(words).encode()).hexdigest()[:10]
    is_requeued = bool(_number(environment, "SLURM_RESTART_COUNT"))
    return replace(found, job=f"slurm-{job}-{digest}", is_requeued=is_requeued)


def requeue(environment: Mapping[str, str]) -> str | None:
    """Returns why not, if it could not. Slurm sends SIGTERM to the job at once, maybe before this returns."""
    try:
        job = _slurm_job(environment)
        if job is None:
            return "this is not a Slurm job"
        # A requeue would bring back a job that has been cancelled.
        listing = _scontrol(environment, "show", "job", job)
        if listing.returncode == -signal.SIGTERM:
            return _ENDING
        shown = dict(re.findall(r"\b(JobState|Restarts)=(\w+)", listing.stdout))
        if (_number(shown, "Restarts") or 0) > (_number(environment, "SLURM_RESTART_COUNT") or 0):
            return None
        if shown.get("JobState", "RUNNING") != "RUNNING":
            return _ENDING
        result = _scontrol(environment, "requeue", job)
    except UsageError as error:
        return str(error)
    except OSError as error:
        return f"cannot run scontrol: {error.strerror}"
    except subprocess.TimeoutExpired:
        return f"scontrol did not answer in {_REQUEUE_SECONDS} seconds"
    # scontrol is a process of the job too, and another task or a pre-emption may have come first.
    if result.returncode in (0, -signal.SIGTERM) or "pending execution" in result.stderr:
        return None
    return " ".join(result.stderr.split()) or f"scontrol exited with status {result.returncode}"


def _scontrol(environment: Mapping[str, str], *words: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        ["scontrol", *words],
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_REQUEUE_SECONDS,
        check=False,
    )


def _slurm_job(environment: Mapping[str, str]) -> str | None:
    """As squeue shows it. One task of an array has the array's own id, which would mean all of its tasks."""
    job = _number(environment, "SLURM_JOB_ID")
    if job is None:
        return None
    array, task = (_number(environment, f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK"))
    return str(job) if array is None or task is None else f"{array}_{task}"


def _from_step(environment: Mapping[str, str], job: str) -> Defaults | None:
    step, tasks = _number(environment, "SLURM_STEP_ID"), _number(environment, "SLURM_STEP_NUM_TASKS", 1)
    if step is None or step >= _FIRST_SPECIAL_STEP or tasks in (None, 1):
        return None
    rank = _rank(environment, "SLURM_PROCID", tasks)
    if rank is None:
        raise UsageError("SLURM_STEP_NUM_TASKS is set, but SLURM_PROCID is not")
    # Steps of one job may run side by side on a host.
    port = _PORTS[(zlib.crc32(job.encode()) + step) % len(_PORTS)]
    host = _first_host(environment.get("SLURM_STEP_NODELIST", ""))
    counts = re.findall(r"(?:^|,)([0-9]{1,5})", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    per_host = max([1, *map(int, counts)])
    return Defaults(tasks, rank, f"{host}:{port}", counts_spares=True, tasks_per_host=per_host)


def _first_host(hosts: str) -> str:
    """Of a list like `rack[1-2]-gpu[08-11,15],login`."""
    first = re.sub(r"\[(\d+)[-,\d]*\]", r"\1", hosts).partition(",")[0]
    if not re.fullmatch(r"[\w.-]+", first, re.ASCII):
        raise UsageError(f"SLURM_STEP_NODELIST must be a list of hosts, not {hosts!r}")
    return first


def _from_torchrun(environment: Mapping[str, str]) -> Defaults:
    nnodes = None
    if text := environment.get("PET_NNODES"):
        bounds = [_parse("PET_NNODES", bound, 1) for bound in text.split(":", 1)]
        if bounds[0] != bounds[-1]:
            raise UsageError(f"PET_NNODES is {text}, but the number of nodes must be fixed; give one number")
        nnodes = bounds[0]
    return Defaults(nnodes, _rank(environment, "PET_NODE_RANK", nnodes), _beside_torchrun(environment))


def _beside_torchrun(environment: Mapping[str, str]) -> str | None:
    if endpoint := environment.get("PET_RDZV_ENDPOINT", "").strip():
        parts = re.fullmatch(r"([\w.-]+|\[[\w:.%]+\])(?::(\d{1,5}))?", endpoint, re.ASCII)
        if not parts or int(parts[2] or 0) > 65535:
            raise UsageError(f"PET_RDZV_ENDPOINT must be HOST or HOST:PORT, not {endpoint!r}")
        host, port = parts[1], int(parts[2] or 29400)
    elif host := environment.get("PET_MASTER_ADDR", "").strip():
        host = f"[{host}]" if ":" in host and not host.startswith("[") else host
        port = _parse("PET_MASTER_PORT", environment.get("PET_MASTER_PORT") or "29500", 0, 65535)
    else:
        return None
    if port == 0:  # any free one, which no other node could know
        return None
    return f"{host}:{port + 1 if port < 65535 else port - 1}"


def _rank(environment: Mapping[str, str], name: str, nnodes: int | None) -> int | None:
    rank = _number(environment, name)
    if rank is not None and nnodes is not None and rank >= nnodes:
        raise UsageError(f"{name} is {rank}, but the job's nodes are numbered from 0 to {nnodes - 1}")
    return rank


def _number(environment: Mapping[str, str], name: str, least: int = 0) -> int | None:
    return _parse(name, text, least) if (text := environment.get(name)) else None


def _parse(name: str, text: str, least: int, most: int = 2**32 - 1) -> int:
    if not (re.fullmatch(r"[0-9]{1,10}", text.strip()) and least <= int(text) <= most):
        raise UsageError(f"{name} must be a whole number from {least} to {most}, not {text!r}")
    return int(text)


def has_checkpoint(job_dir: Path, job: str | None) -> bool:
    """For a job that is requeued. Every node reads node 0's journal, so that all resume or none does."""
    try:
        entries = journal.read(job_folder.find(job_dir).journal)
    except (MulliganError, OSError):
        return False
    if history.has_restarted(entries):  # the script has gone on from a checkpoint of its own
        return False
    return any(map(journal.is_resumable, entries)) and entries[0].get("job") == job


def requeue_if_warned(status: int, folder: job_folder.JobFolder) -> int:
    """Slurm takes the status of a suspended job for a failure, and would not start it again."""
    entries = journal.last_run(journal.read(folder.journal)) if status == Suspended.status else []
    # One that `mulligan suspend` ended is meant to stay so.
    was_warned = any(each["event"] == "suspended" and each["reason"].startswith("on SIG") for each in entries)
    if was_warned and (reason := requeue(os.environ)):
        say(f"the job is not requeued: {reason}")
    return status
