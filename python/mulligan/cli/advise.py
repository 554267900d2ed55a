"""The commands that need no running job: `doctor`, `plan` and `report`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from mulligan import job_folder
from mulligan.cli import flags, observe, waste
from mulligan.cli.flags import JobDir, Json, format_duration, option
from mulligan.errors import MulliganError, UsageError, say
from mulligan.job.history import History, Measured

_SIZES = (8, 64, 512, 4096, 16_384, waste.MOST_GPUS)
_REPORT = Path("mulligan-report.html")
_MOST_STEPS = 10**10
_ASSUMED = Measured(gpus=8, step=1.0, overhead=0.01, state_bytes=0, snapshot_every=1, start_up=300.0)
_ASSUMED_RECOVERY_SECONDS = 30.0

RestartTime = Annotated[
    str | None,
    option("TIME", "From a failure until a restart trains; by default the job's start-up, or 5min."),
]


def doctor(as_json: Json = False) -> int:
    """Try what Mulligan needs of this machine, and give the fix for whatever does not work."""
    from mulligan.cli.doctor import examine

    all_work = True
    for finding in examine():
        all_work &= finding.works
        if as_json:
            print(json.dumps(dataclasses.asdict(finding)), flush=True)
        else:
            print(f"{'ok' if finding.works else 'NO':4}{finding.check:16}{finding.detail}", flush=True)
            if not finding.works:
                print(f"{'':20}It is needed for {finding.needed_for}.")
    return 0 if all_work else 1


def plan(
    job_dir: Annotated[Path | None, option("DIR", "A job whose measurements are the defaults.")] = None,
    state_size: Annotated[
        str | None, option("SIZE", "Of one copy of the weights and optimizer state.")
    ] = None,
    step_time: Annotated[str | None, option("TIME", "Of one optimizer step.")] = None,
    steps: Annotated[int | None, option("N", "The job's length; by default it has no end.")] = None,
    gpus: Annotated[list[int] | None, option("N", "May be repeated; by default from 8 to 100,000.")] = None,
    mtbf: Annotated[str, option("TIME", "Mean time between one GPU's failures.")] = "50000h",
    save_rate: Annotated[str, option("SIZE", "Written to a checkpoint in a second.")] = "10G",
    restart_time: RestartTime = None,
    recovery_time: Annotated[str | None, option("TIME", "The same for Mulligan; by default 30s.")] = None,
    fatal_share: Annotated[float, option("SHARE", "Of failures that also kill a trainer or a node.")] = 0.2,
    overhead: Annotated[
        float | None, option("SHARE", "That Mulligan adds to a step; by default 0.01.")
    ] = None,
    snapshot_every: Annotated[int | None, option("N", "Steps between snapshots; by default 1.")] = None,
    as_json: Json = False,
) -> None:
    """Estimate the time that failures waste, with periodic checkpoints and with Mulligan."""
    for count in gpus or ():
        flags.check_range("--gpus", count, 1, waste.MOST_GPUS)
    flags.check_range("--steps", steps, 1, _MOST_STEPS)
    flags.check_range("--snapshot-every", snapshot_every, 1, _MOST_STEPS)
    for flag, share in (("--fatal-share", fatal_share), ("--overhead", overhead)):
        if share and not 1e-9 <= share <= 1:
            raise UsageError(f"{flag} must be from 0 to 1, not {share:g}")
    job, recovery = _ASSUMED, _ASSUMED_RECOVERY_SECONDS
    if job_dir or state_size is None or step_time is None:
        job, history = _measured_job(job_dir)
        recovery = history.recovery_seconds or recovery
        gpus, steps = gpus or [job.gpus], steps or history.steps
    step = job.step * (1 - job.overhead) if step_time is None else flags.duration("--step-time", step_time)
    size = job.state_bytes if state_size is None else flags.size("--state-size", state_size)
    given = waste.Assumptions(
        gpu_lifetime=flags.duration("--mtbf", mtbf),
        step=step or job.step,
        save=size / flags.size("--save-rate", save_rate, may_be_zero=False),
        restart=_time("--restart-time", restart_time, job.start_up),
        recovery=_time("--recovery-time", recovery_time, recovery),
        overhead=job.overhead if overhead is None else overhead,
        fatal_share=fatal_share,
        snapshot_every=snapshot_every or job.snapshot_every,
        length=steps and steps * step,
    )
    estimates = [waste.estimate(count, given) for count in gpus or _SIZES]
    if as_json:
        rows = [dataclasses.asdict(each) for each in estimates]
        print(json.dumps({"assumptions": dataclasses.asdict(given), "estimates": rows}))
        return
    layout = "{:>8}{:>18}{:>16}{:>21}{:>18}".format
    print(layout("GPUs", "a failure every", "best interval", "waste, checkpoints", "waste, Mulligan"))
    for each in estimates:
        times = map(format_duration, (each.seconds_between_failures, each.checkpoint_interval_seconds))
        print(layout(f"{each.gpus:,}", *times, f"{each.periodic_waste:.1%}", f"{each.mulligan_waste:.1%}"))
    redone = f"up to {given.snapshot_every:,} steps" if given.snapshot_every > 1 else "one step"
    length = f" of a job of {format_duration(given.length)}" if given.length else ""
    print(
        f"\nThis is a model{length}. Each GPU fails at random, once in {format_duration(given.gpu_lifetime)}."
        f"\nA checkpoint holds up the job for {format_duration(given.save)},"
        f" and a restart takes {format_duration(given.restart)}."
        f"\nMulligan adds {100 * given.overhead:.2g}% to a step of {format_duration(given.step)},"
        " and has a spare for every GPU."
        f"\nIt recovers in {format_duration(given.recovery)} and redoes {redone},"
        f" but for {100 * fatal_share:g}% of failures it restarts too."
    )


def report(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The page.")] = _REPORT,
    job_dir: JobDir = None,
    checkpoint_interval: Annotated[str, option("TIME", "Of the checkpoints to compare with.")] = "30min",
    restart_time: RestartTime = None,
) -> None:
    """Write a page with the job's timeline, its recoveries, and the time lost and saved."""
    from mulligan.cli.report import render

    interval = flags.duration("--checkpoint-interval", checkpoint_interval)
    folder = job_folder.find(job_dir)
    history = _history(folder)
    restart = _time("--restart-time", restart_time, (history.measured or _ASSUMED).start_up)
    if output.exists() and output.samefile(folder.journal):
        raise UsageError(f"{output} is the job's journal; choose another name")
    page = render(history, interval, restart)
    try:
        output.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise MulliganError(f"cannot write {output}: {error.strerror}") from None
    say(f"wrote {output}")


def _time(flag: str, text: str | None, default: float) -> float:
    return default if text is None else flags.duration(flag, text, may_be_zero=True)


def _history(folder: job_folder.JobFolder) -> History:
    if not (entries := list(observe.entries_of(folder, follow=False))):
        raise MulliganError(f"{folder.journal} has no entries")
    return History(entries)


def _measured_job(job_dir: Path | None) -> tuple[Measured, History]:
    advice = "give --state-size and --step-time, or the --job-dir of a job that has run about 20 steps"
    if job_dir is None:
        raise UsageError(advice)
    history = _history(job_folder.find(job_dir))
    if not history.measured:
        raise UsageError(f"the job in {job_dir} has not been measured; {advice}")
    return history.measured, history
