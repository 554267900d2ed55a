"""What the journal says of a job's healthy steps."""

import pytest

from tests.harness.cluster import Cluster, wait_for
from tests.harness.tiers import variations

PAUSE = 0.05  # of the script's last rank, in each step


@pytest.mark.parametrize("ranks", [2, *variations(1)])
def test_the_measurement_knows_the_layout_and_leaves_out_a_recovery(ranks):
    with Cluster("--snapshot-every", "8", gpus=2) as cluster:
        faults, steps = ["kill:rank=0,step=9"], {"STEPS": "40"}
        run = cluster.start("busy_rank", ranks=ranks, faults=faults, environment=steps, hold_after="step 39")
        measured = wait_for(lambda: run.events("measured"), "the measurement")[0]
        size = run.rank(0)["snapshot_bytes"]
        result = run.wait()
    assert result.succeeded and len(result.recoveries) == 1, str(result)
    assert measured["gpus"] == ranks and measured["steps"] >= 16
    elapsed = measured["time"] - result.named("first_snapshot")[0]["time"]
    assert measured["steps"] * measured["step_seconds"] < elapsed - result.recoveries[0]["seconds"]
    assert measured["overhead_seconds"] > 0 and measured["step_seconds"] > PAUSE / 2
    assert measured["state_bytes"] == pytest.approx(size, rel=0.1)
    assert measured["snapshot_every"] in ([1] if ranks == 2 else range(3, 17))
