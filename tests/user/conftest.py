import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from mulligan.job import journal
from tests.harness.cluster import TIMEOUT, Result
from tests.harness.shell import TORCHRUN, Shell

TRAIN = Path(__file__).with_name("train.py")
_clean = {}


@dataclass(frozen=True)
class Layout:
    backend: str = "gloo"
    ranks: int = 2
    options: tuple = ()
    torchrun: bool = False

    def command(self, *plans):
        words = [TRAIN, *self.options, *(word for plan in plans for word in ("--at", plan))]
        words += ["--device", "cuda"] if self.backend == "simulator" else []
        if self.torchrun:
            return [*TORCHRUN, "--nproc-per-node", self.ranks, *words]
        return [sys.executable, *words, *(["--fork", self.ranks] if self.ranks > 1 else [])]


def results_in(lines):
    """A step that is run again prints the same line again."""
    return {line for line in lines if line.startswith(("step", "digest"))}


class Jobs(Shell):
    def __init__(self, folder):
        super().__init__(folder)
        self.environment |= {"GLOO_SOCKET_IFNAME": "lo"}
        self.job_dir = folder / "job"

    def clean(self, layout):
        """What the script prints without Mulligan."""
        if layout not in _clean:
            simulator = [sys.executable, "-m", "mulligan_sim", "--gpus", layout.ranks, "--"]
            words = [*simulator * (layout.backend == "simulator"), *layout.command()]
            done = self.call(*words, program=())
            assert done.returncode == 0, done.stderr
            _clean[layout] = results_in(done.stdout.splitlines())
            assert sum(line.startswith("digest") for line in _clean[layout]) == layout.ranks
        return _clean[layout]

    def launch(self, layout, *plans, flags=()):
        flags = [*flags, *["--sim-gpus", layout.ranks] * (layout.backend == "simulator")]
        flags += ["--job-dir", self.job_dir, "--checkpoint-dir", "checkpoints"]
        return self.in_background("run", "--mode", "user", *flags, "--", *layout.command(*plans))

    def in_background(self, *arguments):
        with (self.folder / "out").open("w") as out, (self.folder / "err").open("w") as err:
            return self.start(*arguments, stdout=out, stderr=err)

    def lines(self):
        return (self.folder / "out").read_text().split("\n")[:-1]

    def events(self):
        path = self.job_dir / "journal.jsonl"
        return journal.read(path) if path.exists() else []

    def await_line(self, job, start, after=0):
        """Returns its index."""
        deadline = time.monotonic() + TIMEOUT
        while True:
            has_ended = job.poll() is not None
            for index, line in enumerate(self.lines()[after:], after):
                if line.startswith(start):
                    return index
            assert not has_ended and time.monotonic() < deadline, f"no {start!r}: {self.result(job, 0)}"
            time.sleep(0.001)

    def result(self, job, timeout=TIMEOUT):
        code = job.wait(timeout) if timeout else job.poll()
        errors = (self.folder / "err").read_text()
        said = "\n".join(line for line in errors.splitlines() if line.startswith("mulligan:"))
        return Result([code], self.lines(), errors, said, self.events())

    def run(self, layout, *plans, flags=()):
        return self.result(self.launch(layout, *plans, flags=flags))

    def survives(self, layout, *plans, flags=()):
        """Checks that every plan was carried out, and that the output is the fault-free one."""
        expected = self.clean(layout)
        result = self.run(layout, *plans, flags=flags)
        assert result.succeeded and result.recoveries and not result.named("missed"), str(result)
        assert all((self.folder / plan).exists() for plan in plans), str(result)
        assert results_in(result.lines) == expected, str(result)
        return result


@pytest.fixture
def jobs(tmp_path):
    jobs = Jobs(tmp_path)
    yield jobs
    assert not jobs.end_leftovers()
