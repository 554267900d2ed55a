"""Runs a job with Mulligan or without, on this machine's GPUs or on simulated ones."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mulligan.coordinator import journal
from mulligan.job_folder import JobFolder
from mulligan.rpc.client import Client

ROOT = Path(__file__).parents[1]
_GRACE_SECONDS = 30


class Failed(Exception):
    """A job did not do what its benchmark is meant to measure."""


def script(
    name: str | Path, *arguments: object, ranks: int = 1, torchrun: Sequence[object] = ()
) -> list[str]:
    """The command for a script, which is in `jobs` unless it is a path."""
    path = name if isinstance(name, Path) else Path(__file__).with_name("jobs") / f"{name}.py"
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node"
    words = (*launcher, ranks, *torchrun) if ranks > 1 else ()
    return [sys.executable, *map(str, (*words, path, *arguments))]


class Job:
    def __init__(self, process: "subprocess.Popen[str]", folder: Path) -> None:
        self.process, self.folder = process, folder
        self.client = Client(JobFolder(folder / "job"))

    def lines(self) -> Iterator[str]:
        """As they are printed. Raises at their end if the job has failed."""
        assert self.process.stdout
        yield from self.process.stdout
        if code := self.process.wait():
            raise Failed(f"a job ended with status {code}:\n{self.said()[-2000:]}")

    def reports(self) -> Iterator[dict[str, Any]]:
        return (json.loads(line) for line in self.lines() if line.startswith("{"))

    def go_on(self) -> None:
        """For a job that waits for a line of input."""
        print(file=self.process.stdin, flush=True)

    def said(self) -> str:
        return (self.folder / "errors").read_text(errors="replace")

    def ranks(self) -> list[dict[str, Any]]:
        return list(self.client.status()["ranks"])

    def events(self, name: str) -> list[journal.Entry]:
        return [entry for entry in journal.read(self.folder / "job/journal.jsonl") if entry["event"] == name]


@dataclass(frozen=True)
class Stand:
    real_gpus: int
    """0: they are simulated."""
    quick: bool
    """Small sizes and few repeats, which show only that the benchmarks work."""

    def has(self, gpus: int) -> bool:
        return not self.real_gpus or self.real_gpus >= gpus

    @contextlib.contextmanager
    def start(
        self, command: Sequence[str], mulligan: Sequence[object] | None, gpus: int = 1, timed: bool = False
    ) -> Iterator[Job]:
        """`mulligan` has the flags of `mulligan run`, or is None for a job without it. 0 GPUs: a CPU job.

        `timed` chooses the simulator's timed mode. A job that is still running afterwards is ended.
        """
        simulated = gpus and not self.real_gpus
        with tempfile.TemporaryDirectory(prefix="mulligan-bench-") as name:
            prefix: tuple[object, ...] = ()
            if mulligan is not None:
                flags = "--job-dir", "job", *(("--sim-gpus", gpus) if simulated else ()), *mulligan
                prefix = sys.executable, "-m", "mulligan", "run", *flags, "--"
            elif simulated:
                prefix = sys.executable, "-m", "mulligan_sim", "--gpus", gpus, "--"
            environment = os.environ | {"XDG_RUNTIME_DIR": name, "OMP_NUM_THREADS": "1"}
            environment |= {"MULLIGAN_SIM_SEED": "off", "MULLIGAN_SIM_MEMORY": "80G"}
            environment |= {"MULLIGAN_SIM_TIMED": str(int(timed))}
            with (
                Path(name, "errors").open("w") as errors,
                subprocess.Popen(
                    [*map(str, prefix), *command],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    cwd=name,
                    env=environment,
                    text=True,
                    start_new_session=True,
                ) as process,
            ):
                try:
                    yield Job(process, Path(name))
                finally:
                    _end(process)


def _end(process: "subprocess.Popen[str]") -> None:
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
