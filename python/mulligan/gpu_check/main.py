"""The check's command line."""

import argparse
import os
import signal
import sys
import tempfile
from datetime import datetime
from pathlib import Path

from mulligan.errors import MulliganError, say
from mulligan.gpu_check import checks, results, runner
from mulligan.gpu_check.harness import Harness
from mulligan.launch import gpus, preflight

_RESULTS = Path("build/gpu-check")


def _arguments() -> tuple[argparse.Namespace, list[runner.Check]]:
    parser = argparse.ArgumentParser("gpu_check.py", description="Checks Mulligan on the first GPU here.")
    add = parser.add_argument
    add("--sim-gpus", type=int, metavar="N", help="use the simulator in place of a GPU")
    add("--only", nargs="+", default=[], metavar="CHECK", help="run only these")
    add("--skip", nargs="+", default=[], metavar="CHECK", help="leave these out")
    again = f"run only what failed or was not run in these results; by default the latest in {_RESULTS}"
    add("--failed", nargs="?", const=_RESULTS, type=Path, metavar="ARCHIVE", help=again)
    add("--script", nargs="+", default=[], type=Path, metavar="FILE", help="check your own scripts too")
    add("--results", type=Path, metavar="DIR", help=f"an empty folder; by default a new one in {_RESULTS}")
    add("--archive", type=Path, metavar="FILE", help="the results as one file; by default DIR.zip")
    add("--slowness", type=float, default=1, metavar="FACTOR", help="stretch every deadline")
    arguments = parser.parse_args()
    if arguments.slowness <= 0 or (arguments.sim_gpus is not None and arguments.sim_gpus < 1):
        parser.error("--slowness and --sim-gpus must be more than 0")
    if missing := [str(script) for script in arguments.script if not script.is_file()]:
        parser.error(f"no such script: {', '.join(missing)}")
    known = checks.all_checks(arguments.script)
    names = [check.name for check in known]
    if len(set(names)) < len(names):
        parser.error("two scripts have the same name")
    if unknown := sorted({*arguments.only, *arguments.skip} - {*names}):
        parser.error(f"no such check: {', '.join(unknown)}; the checks are {', '.join(names)}")
    chosen = {*(arguments.only or names)} - {*arguments.skip}
    if arguments.failed:
        chosen &= results.still_open(arguments.failed)
    if not chosen:
        parser.error("no check is left to run")
    return arguments, [check for check in known if check.name in chosen]


def _results_folder(wanted: Path | None) -> Path:
    folder = (wanted or _RESULTS / datetime.now().astimezone().strftime("%Y%m%d-%H%M%S-%f")).resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MulliganError(f"cannot make {folder}: {error.strerror}") from None
    if any(folder.iterdir()):
        raise MulliganError(f"{folder} is not empty; choose another with --results")
    return folder


def _check(arguments: argparse.Namespace, chosen: list[runner.Check]) -> int:
    with tempfile.TemporaryDirectory(prefix="mulligan-check-", ignore_cleanup_errors=True) as scratch:
        preflight.check_torch(sys.executable, simulated=arguments.sim_gpus is not None)
        if arguments.sim_gpus is None:
            with gpus.open_machine(None, 0, Path(scratch)):
                pass  # it has said so if there is no GPU
        folder = _results_folder(arguments.results)
        archive = (arguments.archive or folder.with_name(f"{folder.name}.zip")).resolve()
        harness = Harness(arguments.sim_gpus, Path(scratch), folder, arguments.slowness)
        kept = results.Results(harness, archive, [check.name for check in chosen])
        try:
            runner.run(chosen, harness, kept, arguments.slowness)
        finally:
            print(kept.text(), flush=True)
            harness.stop()
    return int(any(outcome.result in results.OPEN for outcome in kept.outcomes.values()))


def main() -> int:
    """1 if a check failed, and 2 if none could begin."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    for number in (signal.SIGTERM, signal.SIGHUP):  # the workers are in sessions of their own
        signal.signal(number, signal.default_int_handler)
    try:
        return _check(*_arguments())
    except MulliganError as error:
        say(str(error))
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
