"""`python -m mulligan_sim --gpus N -- COMMAND` runs a job straight on simulated GPUs."""

import argparse
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from mulligan_sim import machine


def main() -> int:
    parser = argparse.ArgumentParser("python -m mulligan_sim", description="Runs a job on simulated GPUs.")
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--folder", type=Path, help="where the machine keeps its files, for sabotage")
    parser.add_argument("command", nargs="+", metavar="COMMAND")
    arguments = parser.parse_args()
    try:
        with (
            tempfile.TemporaryDirectory(prefix="mulligan-sim-") as scratch,
            machine.start(arguments.gpus, arguments.folder or Path(scratch)) as running,
            subprocess.Popen(arguments.command, env=running.direct_environment()) as job,
        ):
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the job too
            signal.signal(signal.SIGTERM, lambda number, _: job.send_signal(number))
            status = job.wait()
    except (OSError, ValueError) as error:
        print(f"mulligan-sim: {error}", file=sys.stderr)
        return 2
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
