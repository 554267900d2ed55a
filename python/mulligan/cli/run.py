"""`mulligan run`: from flags to settings."""

import math
from pathlib import Path
from typing import Annotated

import typer

from mulligan import faults, job_folder
from mulligan.errors import UsageError
from mulligan.launch import front, preflight
from mulligan.memory import MIB, format_size, parse_size
from mulligan.settings import DEFAULT_COPY_BUDGET, DEFAULT_HANG_TIMEOUT, Settings, default_snapshot_memory

_MOST_SIMULATED_GPUS = 16
_SMALLEST_LOG_BUDGET = 4 * MIB


def run(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND", help="What you would run without Mulligan.")
    ] = None,
    job_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where the job keeps its socket and journal.")
    ] = None,
    sim_gpus: Annotated[
        int | None, typer.Option(metavar="N", help=f"Run on N simulated GPUs, 1 to {_MOST_SIMULATED_GPUS}.")
    ] = None,
    spare_gpus: Annotated[
        int, typer.Option(metavar="N", help="Hide N GPUs from the job, to replace any that are lost.")
    ] = 0,
    hang_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long a busy device may make no progress.")
    ] = DEFAULT_HANG_TIMEOUT,
    snapshot_every: Annotated[
        str, typer.Option(metavar="STEPS|auto", help="Steps between snapshots in host memory.")
    ] = "auto",
    snapshot_memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="Host memory for this node's snapshots; by default half of what is free."
        ),
    ] = None,
    log_budget: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Shared memory for each rank's log; by default up to 2 GiB."),
    ] = None,
    copy_budget: Annotated[
        str,
        typer.Option(
            metavar="SIZE", help="Below this much a step, copy gradients and outputs to the host too."
        ),
    ] = format_size(DEFAULT_COPY_BUDGET),
    max_recoveries: Annotated[
        int | None, typer.Option(metavar="N", help="Stop the job rather than recover more than N times.")
    ] = None,
    no_validate: Annotated[
        bool, typer.Option("--no-validate", help="Do not replay steps to prove that recovery would be exact.")
    ] = False,
    allow_inject: Annotated[
        bool, typer.Option("--allow-inject", help="Accept faults from `mulligan inject`.")
    ] = False,
    inject: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FAULT", help="A fault, such as kill:rank=1,step=5,phase=backward. May be repeated."
        ),
    ] = None,
) -> int:
    """Run a training job, and recover it from faults."""
    if sim_gpus is not None and not 1 <= sim_gpus <= _MOST_SIMULATED_GPUS:
        raise UsageError(f"--sim-gpus must be from 1 to {_MOST_SIMULATED_GPUS}, not {sim_gpus}")
    if spare_gpus < 0:
        raise UsageError(f"--spare-gpus must be 0 or more, not {spare_gpus}")
    if sim_gpus is not None and sim_gpus + spare_gpus > _MOST_SIMULATED_GPUS:
        raise UsageError(f"--sim-gpus and --spare-gpus may add up to {_MOST_SIMULATED_GPUS} at most")
    if not 0 < hang_timeout < math.inf:
        raise UsageError(f"--hang-timeout must be a positive number of seconds, not {hang_timeout:g}")
    if max_recoveries is not None and max_recoveries < 0:
        raise UsageError(f"--max-recoveries must be 0 or more, not {max_recoveries}")
    interval = _interval(snapshot_every)
    memory = (
        default_snapshot_memory() if snapshot_memory is None else _size("--snapshot-memory", snapshot_memory)
    )
    log_bytes = None if log_budget is None else _size("--log-budget", log_budget, _SMALLEST_LOG_BUDGET)
    copy_bytes = _size("--copy-budget", copy_budget)
    planned = tuple(map(faults.parse, inject or ()))
    resolved = preflight.resolve_command(command or ())
    preflight.check_torch(resolved[0], simulated=sim_gpus is not None)

    folder = job_folder.claim(job_dir)
    settings = Settings(
        job_dir=folder.path,
        command=resolved,
        sim_gpus=sim_gpus,
        spare_gpus=spare_gpus,
        hang_timeout=hang_timeout,
        snapshot_every=interval,
        snapshot_memory=memory,
        copy_budget=copy_bytes,
        max_recoveries=max_recoveries,
        validate=not no_validate,
        allow_inject=allow_inject,
        faults=planned,
    )
    return front.run(settings, folder, log_bytes)


def _size(flag: str, text: str, least: int = 0) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None
    if size < least:
        raise UsageError(f"{flag} must be at least {format_size(least)}, not {format_size(size)}")
    return size


def _interval(text: str) -> int | None:
    if text == "auto":
        return None
    if not text.isdecimal() or int(text) == 0:
        raise UsageError(f"--snapshot-every must be auto or a positive number of steps, not {text!r}")
    return int(text)
