"""Each cell of docs/failures.md: the same harm to the same job, with Mulligan at each level and without."""

import os
import re
import signal
import subprocess
import sys
from collections import Counter

import pytest
import torch

from tests.harness import ordinary_user
from tests.harness.cluster import MULLIGAN, ROOT, TIMEOUT, script_path, wait_for
from tests.harness.shell import TWO_RANKS, Shell
from tests.harness.tiers import variation

PLAIN, SUSPENDED = "Plain torchrun", 75
COMMAND = [*TWO_RANKS, "--max-restarts", 2, script_path("careful")]
CHECKPOINT_STEP, HARM_STEP = 4, 6


def read_tables():
    tables = re.findall(r"(?:^\|.*\n)+", (ROOT / "docs/failures.md").read_text(), re.MULTILINE)
    cells, outcomes = ([row[2:-2].split(" | ") for row in table.splitlines()] for table in tables)
    (_, *columns), _, *rows = cells
    by_failure = {failure: dict(zip(columns, row, strict=True)) for failure, *row in rows}
    return by_failure, [row[0] for row in outcomes[2:]]


TABLE, BEST_FIRST = read_tables()


class Job:
    def __init__(self, folder, column, spares=0):
        self.folder, self.column, self.spares = folder, column, spares
        self.shell = Shell(folder, unprivileged=column in ("Ordinary user", "Without CRIU"))
        self.shell.environment.update(STEPS="10", TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="100")
        # Or a restarted rank may read the last attempt's NCCL id, in any column, and use up a restart.
        self.shell.environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        if column == "Without CRIU":
            self.shell.environment["MULLIGAN_CRIU"] = "/nonexistent"

    def start(self):
        if self.column == PLAIN:
            machine = "-m", "mulligan_sim", "--gpus", 2 + self.spares, "--folder", "job/simulator"
            (self.folder / "job/simulator").mkdir(parents=True, exist_ok=True)
            self._start(*machine, "--", *COMMAND, program=(sys.executable,))
        else:
            machine = "--sim-gpus", 2 + self.spares, "--spare-gpus", self.spares, "--job-dir", "job"
            saving = "--checkpoint-every", CHECKPOINT_STEP, "--checkpoint-on", "TERM"
            self._start("run", *machine, *saving, "--hang-timeout", 15, "--", *COMMAND)

    def resume(self):
        self._start("resume", "--job-dir", "job")

    def _start(self, *arguments, program=(MULLIGAN,)):
        with open(self.folder / "out", "a") as out, open(self.folder / "err", "a") as err:
            self.process = self.shell.start(*arguments, program=program, stdout=out, stderr=err)

    def wait(self):
        return self.process.wait(TIMEOUT)

    def lines(self, start):
        return [line.split()[1:] for line in self.read("out").splitlines() if line.startswith(start)]

    def read(self, name):
        return (self.folder / name).read_text()

    def await_harm_step(self):
        def is_there():
            assert self.process.poll() is None, self.read("err")
            saved = self.column == PLAIN or list(self.folder.glob("job/checkpoints/checkpoint-??????"))
            return saved and self.lines("waiting") and len(self.lines(f"step {HARM_STEP - 1}")) == 2

        wait_for(is_there, "the step")
        self.trainer, self.worker = map(int, self.lines("waiting")[0])

    def go(self, word=""):
        (self.folder / "word").write_text(word)
        (self.folder / "word").rename(self.folder / "go")

    def sabotage(self, how):
        command = sys.executable, "-m", "mulligan_sim.sabotage", self.folder / "job/simulator", how, "1"
        subprocess.run(command, check=True)

    def hang(self):
        """Stops the process that has the GPU's context."""
        ranks = [] if self.column == PLAIN else self.shell.json("status", "--job-dir", "job")[0]["ranks"]
        os.kill(
            next((each["proxy_pid"] for each in ranks if each["rank"] == 1), self.trainer), signal.SIGSTOP
        )

    def kill_all(self):
        for pid in self.shell.processes():
            os.kill(pid, signal.SIGSTOP)  # so that none can tidy up after another
        wait_for(lambda: not self.shell.end_leftovers(), "the processes to end")

    def outcome(self):
        """Does what the docs tell a user to do, until the job has finished."""
        code = self.wait()
        if code == 0:
            if len(self.lines("starts")) > 2:
                assert self.lines("starts")[-1][1] == str(CHECKPOINT_STEP)
                return "restarts"
            return "goes back" if self.repeated() else "goes on"
        self.go()
        if self.column != PLAIN:
            self.resume()
            if self.wait() == 0:
                assert len(self.lines("starts")) == 2 and (code == SUSPENDED) == (not self.repeated())
                return "is suspended" if code == SUSPENDED else "can resume"
            exported = self.shell.call("export", "--job-dir", "job", "-o", "own.pt")
            assert exported.returncode == 0, exported.stderr
        first = torch.load(self.folder / "own.pt", map_location="cpu")["step"]
        self.start()
        assert self.wait() == 0, self.read("err")
        assert self.lines("starts")[-1][1] == str(first)
        return {HARM_STEP: "is saved", CHECKPOINT_STEP: "ends"}[first]

    def repeated(self):
        counts = Counter(int(step) for step, rank, _ in self.lines("step") if rank == "1")
        repeated = sorted(step for step, count in counts.items() if count > 1)
        # The checkpoint may find the script between the update and the line of the step before.
        assert min(repeated, default=CHECKPOINT_STEP) >= CHECKPOINT_STEP - 1
        return repeated


HARMS = {
    "A GPU's context breaks": lambda job: job.sabotage("ecc"),
    "A GPU hangs": Job.hang,
    "A network error": lambda job: job.sabotage("network"),
    "A GPU is lost, and there is a spare": lambda job: job.sabotage("vanish"),
    "A GPU is lost, with no spare": lambda job: job.sabotage("vanish"),
    "A trainer is killed": lambda job: os.kill(job.trainer, signal.SIGKILL),
    "A trainer segfaults": lambda job: os.kill(job.trainer, signal.SIGSEGV),
    "A loader's worker is killed": lambda job: os.kill(job.worker, signal.SIGKILL),
    "The script raises an exception": lambda job: job.go("raise"),
    "A rank is stuck on its host": lambda job: job.go("block"),
    "Pre-emption, with SIGTERM": lambda job: job.process.terminate() or job.wait(),
    "Every process is killed": Job.kill_all,
}


@pytest.fixture(scope="module")
def digests(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("clean"), PLAIN)
    job.go()
    job.start()
    assert job.wait() == 0 and len(job.lines("digest")) == 2, job.read("err")
    return job.lines("digest")


def test_mulligan_is_nowhere_the_worse():
    assert TABLE.keys() == HARMS.keys()
    for failure, row in TABLE.items():
        assert max(map(BEST_FIRST.index, row.values())) == BEST_FIRST.index(row[PLAIN]), failure


@variation
@pytest.mark.parametrize(("failure", "column"), [(name, column) for name in TABLE for column in TABLE[name]])
def test_a_cell(tmp_path, digests, failure, column):
    if column == "Root" and not ordinary_user.IS_ROOT:
        pytest.skip("it needs root")
    job = Job(tmp_path, column, spares=int("is a spare" in failure))
    if "stuck" in failure or (failure, column) == ("A GPU hangs", PLAIN):
        job.shell.environment["GROUP_TIMEOUT"] = "15"
    try:
        job.start()
        job.await_harm_step()
        HARMS[failure](job)
        if not (tmp_path / "go").exists():
            job.go()
        assert job.outcome() == TABLE[failure][column], job.read("err")
        assert job.lines("digest") == digests
        if TABLE[failure][column] == "goes on":
            assert "mulligan: recovered" in job.read("err")
    finally:
        job.shell.end_leftovers()
