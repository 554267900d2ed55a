"""Trains the example twice on two GPUs, kills one GPU's proxy the second time, and compares the output."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pynvml
from rich.console import Console
from rich.table import Table

from mulligan import job_folder
from mulligan.job import journal
from mulligan.launch.gpus import visible_gpus

EXAMPLE = Path(__file__).resolve().parent.parent / "examples/gpt.py"
FAULT_STEP = 7
FAULT = f"kill:rank=1,step={FAULT_STEP},phase=backward"
console = Console(highlight=False, markup=False)


def count_gpus() -> int:
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        uuids = [pynvml.nvmlDeviceGetUUID(handle) for handle in handles]
        return len(visible_gpus(uuids, os.environ.get("CUDA_VISIBLE_DEVICES")))
    return 0


def train(flags: list[str], folder: Path) -> list[str]:
    """Returns what the job printed, sorted, since the ranks print in any order."""
    command = ["torchrun", "--standalone", "--nproc-per-node", "2", os.path.relpath(EXAMPLE)]
    console.print("$", "mulligan", "run", *flags, "--", *command, style="bold", soft_wrap=True)
    command[0] = str(Path(sys.executable).with_name("torchrun"))
    result = subprocess.run(
        [sys.executable, "-m", "mulligan", "run", "--job-dir", str(folder), *flags, "--", *command],
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    if result.returncode != 0:
        raise SystemExit(f"demo failed: the job exited with status {result.returncode}")
    return sorted(result.stdout.splitlines(), key=lambda line: [word.zfill(9) for word in line.split()])


def show_comparison(clean: list[str], struck: list[str]) -> None:
    table = Table("", "without a fault", "with the fault", "", box=None, pad_edge=False)
    for before, after in zip(clean, struck, strict=False):
        label, _, value = before.rpartition(" ")
        note = "equal" if before == after else "DIFFERENT"
        if label.startswith(f"step {FAULT_STEP} rank 1 "):
            note += ", killed"
        table.add_row(
            label, value[:20], after.rpartition(" ")[2][:20], note, style=None if before == after else "red"
        )
    console.print(table)


def main() -> None:
    flags = []
    if count_gpus() < 2:
        flags = ["--sim-gpus", "2"]
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    gpus = "two SIMULATED GPUs" if flags else "two real GPUs"
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # What torchrun would choose, with a warning.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Or two runs on real GPUs may differ.

    with tempfile.TemporaryDirectory(prefix="mulligan-demo-") as scratch:
        console.print(f"Training a small GPT on {gpus}.")
        clean = train(flags, Path(scratch, "clean"))
        console.print("\nAgain, and this time rank 1 loses its GPU context in the middle of a backward pass.")
        struck = train([*flags, "--inject", FAULT], Path(scratch, "struck"))
        entries = journal.read(job_folder.find(Path(scratch, "struck")).journal)

    console.print()
    show_comparison(clean, struck)
    recoveries = [entry for entry in entries if entry["event"] == "recovered"]
    for entry in recoveries:
        console.print(
            f"\nRecovered from {entry['fault']} on ranks {entry['ranks']} at step {entry['step']} in "
            f"{entry['seconds']:.2f} s. Source: {entry['source']}. Steps replayed: {entry['steps_replayed']}."
        )
    if not recoveries:
        raise SystemExit("demo failed: the journal shows no recovery")
    if not clean or clean != struck:
        raise SystemExit("demo failed: the two runs did not print the same lines")
    console.print(f"All {len(clean)} lines equal the fault-free run's, on {gpus}.", style="bold green")


if __name__ == "__main__":
    main()
