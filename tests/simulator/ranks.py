"""Machines and ranks that a test drives one call at a time, here or on a host of `harness.hosts`."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

SYSTEM_ERROR, INVALID_USAGE, REMOTE_ERROR = 2, 5, 6
_REPORT = "import json, os; print(json.dumps(dict(os.environ)), flush=True); os.read(0, 1)"


class Process:
    def __init__(self, command, environment, host):
        command = host.command(*command) if host else command
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        self.process = subprocess.Popen(command, env=environment, text=True, **pipes)

    def read(self):
        return json.loads(self.process.stdout.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()


class Machine(Process):
    def __init__(self, folder, host=None, **variables):
        command = sys.executable, "-m", "mulligan_sim", "--gpus=3", f"--folder={folder}", "--"
        environment = os.environ | {"MULLIGAN_SIM_NETWORK": "1", "MULLIGAN_SIM_SEED": "0"} | variables
        environment.pop("CUDA_VISIBLE_DEVICES", None)
        super().__init__([*command, sys.executable, "-c", _REPORT], environment, host)
        self.host, self.environment = host, self.read()

    def sabotage(self, how, gpu):
        folder = self.environment["MULLIGAN_SIM_FOLDER"]
        subprocess.run([sys.executable, "-m", "mulligan_sim.sabotage", folder, how, str(gpu)], check=True)


class Rank(Process):
    """See `jobs/rank.py` for the calls."""

    def __init__(self, machine):
        script = Path(__file__).parent / "jobs" / "rank.py"
        super().__init__([sys.executable, script], machine.environment, machine.host)

    def send(self, *call):
        print(json.dumps(call), file=self.process.stdin, flush=True)

    def __call__(self, *call):
        self.send(*call)
        return self.read()


def on_all(ranks, *call):
    for rank in ranks:
        rank.send(*call)
    return [rank.read() for rank in ranks]


def form(ranks, devices=(0, 1, 2), interfaces="lo"):
    """Joins the ranks in a new communicator, and returns its id."""
    identity = ranks[0]("make_id", interfaces)
    for number, rank in enumerate(ranks):
        rank("join", identity, number, len(ranks), devices[number])
    assert on_all(ranks, "settle") == [0] * len(ranks)
    return identity
