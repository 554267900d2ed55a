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
from mulligan.job.history import History

_SIZES = (8, 64, 512, 4096, 16_384, waste.MOST_GPUS)
_REPORT = Path("mulligan-report.html")

RestartTime = Annotated[str, option("TIME", "From a failure until a restarted job trains again.")]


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
    state_size: Annotated[str, option("SIZE", "Of one copy of the weights and the optimizer's state.")],
    step_time: Annotated[str, option("TIME", "Of one optimizer step.")],
    gpus: Annotated[list[int] | None, option("N", "May be repeated; by default from 8 to 100,000.")] = None,
    mtbf: Annotated[str, option("TIME", "Mean time between one GPU's failures.")] = "50000h",
    save_rate: Annotated[str, option("SIZE", "Written to a checkpoint in a second.")] = "10G",
    restart_time: RestartTime = "5min",
    recovery_time: Annotated[str, option("TIME", "The same for Mulligan.")] = "30s",
    fatal_share: Annotated[float, option("SHARE", "Of failures that also kill a trainer or a node.")] = 0.2,
    overhead: Annotated[float, option("SHARE", "That Mulligan adds to a step.")] = 0.01,
    as_json: Json = False,
) -> None:
    """Estimate the time that failures waste, with periodic checkpoints and with Mulligan."""
    for count in gpus or ():
        flags.check_range("--gpus", count, 1, waste.MOST_GPUS)
    for flag, share in (("--fatal-share", fatal_share), ("--overhead", overhead)):
        if not (share == 0 or 1e-9 <= share <= 1):
            raise UsageError(f"{flag} must be from 0 to 1, not {share:g}")
    given = waste.Assumptions(
        gpu_lifetime=flags.duration("--mtbf", mtbf),
        step=flags.duration("--step-time", step_time),
        save=flags.size("--state-size", state_size) / flags.size("--save-rate", save_rate, 1),
        restart=flags.duration("--restart-time", restart_time, may_be_zero=True),
        recovery=flags.duration("--recovery-time", recovery_time, may_be_zero=True),
        overhead=overhead,
        fatal_share=fatal_share,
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
    print(
        f"\nThis is a model. Each GPU fails at random, once in {format_duration(given.gpu_lifetime)}."
        f"\nA checkpoint holds up the job for {format_duration(given.save)},"
        f" and a restart takes {format_duration(given.restart)}."
        f"\nMulligan adds {100 * overhead:g}% to a step, and has a replica and a spare for every GPU."
        f"\nIt recovers in {format_duration(given.recovery)} and redoes one step,"
        f" but for {100 * fatal_share:g}% of failures it restarts too."
    )


def report(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The page.")] = _REPORT,
    job_dir: JobDir = None,
    checkpoint_interval: Annotated[str, option("TIME", "Of the checkpoints to compare with.")] = "30min",
    restart_time: RestartTime = "5min",
) -> None:
    """Write a page with the job's timeline, its recoveries, and the time lost and saved."""
    from mulligan.cli.report import render

    interval = flags.duration("--checkpoint-interval", checkpoint_interval)
    restart = flags.duration("--restart-time", restart_time, may_be_zero=True)
    folder = job_folder.find(job_dir)
    if not (entries := list(observe.entries_of(folder, follow=False))):
        raise MulliganError(f"{folder.journal} has no entries")
    if output.exists() and output.samefile(folder.journal):
        raise UsageError(f"{output} is the job's journal; choose another name")
    page = render(History(entries), interval, restart)
    try:
        output.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise MulliganError(f"cannot write {output}: {error.strerror}") from None
    say(f"wrote {output}")
