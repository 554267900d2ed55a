"""The stall of one snapshot, beside torch.save and torch.distributed.checkpoint.async_save of the same state.

The other two run without Mulligan. The stall is the time for which training is blocked. The cost is all that
the steps around a save take beyond the median step, so it also counts what the work behind them slows down.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table

from mulligan.job_folder import JobFolder
from mulligan.rpc.client import Client

JOB = Path(__file__).with_name("snapshot_job.py")
WAYS = ("mulligan", "torch.save", "async_save")
SIZES = {"100 MB": 10**8, "1 GB": 10**9}
EVERY = 6
SAVES = 5
WARM_UP = 1  # saves that are not counted: they meet pages that have never been touched
AFFECTED = 4  # steps, from the one that saves


def _command(way: str, size: int, folder: Path, simulated: bool) -> list[str]:
    steps = EVERY * (WARM_UP + SAVES + 1) - 1
    job = [sys.executable, str(JOB), way, str(size), str(EVERY), str(steps), str(folder)]
    if way == "mulligan":
        flags = ["--job-dir", str(folder / "job"), "--snapshot-every", str(EVERY)]
        return [sys.executable, "-m", "mulligan", "run", *flags, *["--sim-gpus", "1"] * simulated, "--", *job]
    return [sys.executable, "-m", "mulligan_sim", "--gpus", "1", "--", *job] if simulated else job


def measure(way: str, size: int, simulated: bool) -> tuple[list[float], list[float], float]:
    """Each save's stall and cost, and the time of a step that no save affects."""
    seconds, stalls = {}, {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with subprocess.Popen(_command(way, size, folder, simulated), stdout=subprocess.PIPE) as job:
            assert job.stdout
            for line in map(json.loads, job.stdout):
                step = line["step"]
                seconds[step] = line["seconds"]
                if way != "mulligan":
                    stalls[step] = line["saving"]
                elif step % EVERY == 2 and step > EVERY:
                    (rank,) = Client(JobFolder(folder / "job")).status()["ranks"]
                    assert rank["snapshot_copied_bytes"] > 0.95 * size, "all of the state changes"
                    stalls[rank["snapshot_step"]] = rank["snapshot_stall_seconds"]
    if job.returncode:
        raise SystemExit(f"the {way} job failed")
    saves = [EVERY * count for count in range(WARM_UP + 1, WARM_UP + SAVES + 1)]
    plain = statistics.median(seconds[save + later] for save in saves for later in range(AFFECTED, EVERY))
    costs = [sum(seconds[save + later] - plain for later in range(AFFECTED)) for save in saves]
    return [stalls[save] for save in saves], costs, plain


def _spread(values: Sequence[float]) -> str:
    return f"{1000 * statistics.median(values):.0f} ({1000 * min(values):.0f} to {1000 * max(values):.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulated", action="store_true", help="the default if there is no GPU")
    simulated = parser.parse_args().simulated or not Path("/dev/nvidiactl").exists()
    title = f"Saving once, in ms: median and range of {SAVES}, {'simulated' if simulated else 'on GPU 0'}"
    table = Table("state", "way", "stall", "cost", "step", title=title)
    for label, size in SIZES.items():
        for way in WAYS:
            stalls, costs, step = measure(way, size, simulated)
            table.add_row(label, way, _spread(stalls), _spread(costs), f"{1000 * step:.0f}")
    Console().print(table)


if __name__ == "__main__":
    main()
