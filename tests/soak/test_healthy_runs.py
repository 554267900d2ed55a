"""With kernels that vary and no fault, nothing is stopped, blamed or called a straggler."""

import contextlib
import os
import random
import subprocess
import sys

import pytest

from tests.harness.cluster import Cluster
from tests.harness.verdicts import NONDETERMINISTIC, alarms
from tests.soak.loops.generator import generate

pytestmark = pytest.mark.skipif(not os.environ.get("MULLIGAN_SOAK"), reason="part of `make soak`")

STEPS = 48  # past the second validation, and enough windows for a straggler
# Every other run is one of these, with its ranks. The rest are generated loops.
SCRIPTS = [
    ("plain", 1),
    ("plain", 3),
    ("busy_rank", 3),
    ("grad_scaler", 1),
    ("grad_scaler", 2),
    ("own_nan", 1),
    ("own_nan", 2),
    ("reads_low_bits", 2),
    ("evaluation", 2),
    ("fsdp2 clip", 2),
    ("zero", 2),
]
# A neighbour on one core, which works in bursts. It ends with its parent.
BUSY = """
import os, sys, time
parent, core, rest = os.getppid(), int(sys.argv[1]), float(sys.argv[2])
os.sched_setaffinity(0, [core])
while os.getppid() == parent:
    until = time.monotonic() + 0.5
    while time.monotonic() < until:
        pass
    time.sleep(rest)
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster(gpus=3, environment=NONDETERMINISTIC) as cluster:
        yield cluster


@contextlib.contextmanager
def load(chance):
    """On some of the cores or on all, so that one rank may suffer more than another."""
    cores = sorted(os.sched_getaffinity(0))
    chosen = chance.sample(cores, chance.randint(1, len(cores))) * chance.randint(1, 2)
    command = sys.executable, "-S", "-c", BUSY
    neighbours = [subprocess.Popen([*command, str(core), chance.choice(["0", "0.5"])]) for core in chosen]
    try:
        yield
        assert all(neighbour.poll() is None for neighbour in neighbours)
    finally:
        for neighbour in neighbours:
            neighbour.kill()
            neighbour.wait()


@pytest.mark.parametrize("seed", range(200))
def test_a_healthy_run_raises_no_alarm(cluster, seed, tmp_path):
    if seed % 2:
        loop, path = generate(seed, STEPS, kernels_vary=True), tmp_path / f"loop_{seed}.py"
        path.write_text(loop.text)
        command, ranks = [path], loop.ranks
    else:
        words, ranks = SCRIPTS[seed // 2 % len(SCRIPTS)]
        command = words.split()
    with load(random.Random(seed)) if seed % 3 == 0 else contextlib.nullcontext():
        result = cluster.run(*command, ranks=ranks, environment={"STEPS": str(STEPS)})
    assert result.succeeded and not alarms(result.events), f"{command} on {ranks} ranks\n{result}"
