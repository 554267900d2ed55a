"""Generated training loops, struck at random calls, against their fault-free runs."""

import difflib
import os

import pytest

from tests.harness.cluster import Cluster
from tests.harness.verdicts import alarms
from tests.soak.loops.generator import flags_of, generate

# An ordinary loop, a kept bucket, slices of a rank's own in the update, and a factor of its own.
# Choose them again when the generator's draws change.
SEEDS = [10, 37, 109, 128, 178]
if chosen := os.environ.get("MULLIGAN_SOAK_LOOP"):
    SEEDS = [int(chosen)]
elif os.environ.get("MULLIGAN_SOAK"):
    SEEDS = range(500)


@pytest.fixture(scope="module")
def cluster(request):
    with Cluster(*request.param.split(), gpus=3) as cluster:
        yield cluster


def check(cluster, loop, path):
    """Returns the sources that recovered it."""
    clean = cluster.run(path, ranks=loop.ranks)
    assert clean.succeeded and clean.lines and not alarms(clean.events), str(clean)
    result = cluster.run(path, ranks=loop.ranks, faults=loop.faults)
    assert result.succeeded, str(result)
    assert len(result.named("injected")) == len(loop.faults) and result.recoveries, str(result)
    changes = "\n".join(difflib.unified_diff(clean.lines, result.lines, "fault-free", "struck", lineterm=""))
    assert not changes, f"a wrong result\n{changes}\n{result}"
    fast = {entry["step"] for entry in result.recoveries if entry["source"] != "memory"}
    slow = {entry["step"] for entry in result.recoveries if entry["source"] == "memory"}
    assert set(loop.fast_steps) <= fast - slow, f"a replica should have served\n{result}"
    return [entry["source"] for entry in result.recoveries]


@pytest.mark.parametrize(
    ("seed", "cluster"),
    [pytest.param(seed, flags_of(seed), id=str(seed)) for seed in SEEDS],
    indirect=["cluster"],
)
def test_a_generated_loop(cluster, seed, tmp_path, record_property):
    loop, path = generate(seed), tmp_path / f"loop_{seed}.py"
    path.write_text(loop.text)
    try:
        sources = check(cluster, loop, path)
    except AssertionError as error:
        raise AssertionError(f"{path} failed; repeat it with: make soak LOOP={seed}") from error
    record_property("sources", sources)
