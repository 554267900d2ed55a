"""Kernels whose low bits vary from run to run."""

import pytest

from tests.harness.cluster import Cluster
from tests.harness.tiers import variations

FAULTS = [f"kill:rank=1,step={step},phase=backward" for step in (3, 4, 5, 6)]


@pytest.fixture(scope="module")
def cluster():
    with Cluster(gpus=2, environment={"MULLIGAN_SIM_NONDETERMINISTIC": "1"}) as cluster:
        yield cluster


def test_a_drifting_loss_goes_on(cluster):
    result = cluster.run("reads_low_bits", faults=FAULTS)
    assert result.succeeded and [entry["source"] for entry in result.recoveries] == ["peer"] * 4, str(result)
    assert sum(entry["drifted_values"] for entry in result.recoveries) > 0
    assert [entry["result"] for entry in result.named("validated")] == ["inconclusive"]
    digests = [line for line in result.lines if line.startswith("digest")]
    assert len(digests) == 2 and digests[0] == digests[1]


@pytest.mark.parametrize("what", ["count", *variations("flag")])
def test_a_changed_count_or_flag_stops_the_job(cluster, what):
    result = cluster.run("reads_low_bits", what, faults=FAULTS[:1])
    assert result.codes is None and not result.recoveries, str(result)
    assert "came out differently" in result.named("stopped")[0]["reason"]
    assert "Traceback" not in result.errors + result.said
