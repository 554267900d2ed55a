"""Damaged logs through the dispatch loop, under AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import subprocess
import sys

import pytest
from mulligan._native import ffi

from tests.harness.cluster import ROOT, Cluster
from tests.harness.logs import Recording

SEED = os.environ.get("MULLIGAN_SOAK_SEED") or "0"
ROUNDS = 500_000
JOBS = [
    ("plain", 2),
    ("pinned_batches", 2),
    ("graphed whole", 2),
    *((f"math_libraries {case}", 1) for case in ("convolution", "recurrent", "solvers", "sparse")),
]
pytestmark = pytest.mark.skipif(not os.environ.get("MULLIGAN_SOAK"), reason="`make soak` runs it")


@pytest.fixture(scope="module")
def fuzzer(tmp_path_factory):
    program = tmp_path_factory.mktemp("fuzzer") / "fuzz_records"
    subprocess.run([sys.executable, ROOT / "scripts/build_fuzzer.py", program], check=True)
    return program


@pytest.fixture(scope="module")
def cluster():
    with Cluster("--snapshot-memory", "0", "--snapshot-disk", "0", gpus=2) as cluster:
        yield cluster


@pytest.mark.parametrize(("command", "ranks"), JOBS)
def test_what_passes_the_checks_is_safe_to_dispatch(fuzzer, cluster, tmp_path, command, ranks):
    run = cluster.start(*command.split(), ranks=ranks, hold_after="step 4")
    run.await_lines("step 4")
    recording = Recording.of(run.pids[0])
    assert run.wait().succeeded
    (tmp_path / "log").write_bytes(recording.log)
    (tmp_path / "catalog").write_bytes(recording.catalog)
    arena = ffi.from_buffer("mg_channel *", recording.fields).arena
    result = subprocess.run(
        [fuzzer, tmp_path / "log", tmp_path / "catalog", str(arena), SEED, str(ROUNDS)],
        env={"ASAN_OPTIONS": "detect_leaks=0", "UBSAN_OPTIONS": "print_stacktrace=1"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, f"{result.args}\n{result.stderr}"
    carried_out, refused = map(int, result.stdout.split())
    assert min(carried_out, refused) > ROUNDS / 10
