"""The example, as it is, against the CPU and against itself."""

import pytest

from tests.harness.cluster import GPT, Cluster
from tests.harness.tiers import variation, variations


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        yield cluster


def losses(lines):
    return {tuple(line.split()[1:4]): float(line.split()[-1]) for line in lines if line.startswith("step")}


@pytest.mark.parametrize("ranks", [2, *variations(1, 4)])
def test_every_loss_is_the_cpus(cluster, ranks):
    on_gpu = losses(cluster.clean(GPT, "--dropout", "0", ranks=ranks))
    on_cpu = losses(cluster.clean(GPT, "--dropout", "0", "--device", "cpu", ranks=ranks))
    assert len(on_gpu) == 12 * ranks
    assert on_gpu == pytest.approx(on_cpu, abs=1e-4, rel=0)


@variation
def test_bf16_trains_and_recovers(cluster):
    result = cluster.survives(GPT, "--bf16", faults=["sticky:rank=0,step=6,phase=backward"])
    by_step = losses(result.lines)
    assert by_step["11", "rank", "0"] < by_step["0", "rank", "0"] - 1


def test_sticky_faults_in_both_passes_on_both_ranks(cluster):
    places = [(0, 1, "forward"), (1, 2, "backward"), (1, 6, "forward"), (0, 11, "backward")]
    result = cluster.survives(
        GPT, faults=[f"sticky:rank={r},step={s},phase={phase}" for r, s, phase in places]
    )
    seen = [(e["fault"], e["ranks"], e["step"], e["source"], e["steps_replayed"]) for e in result.recoveries]
    assert seen == [("sticky", [rank], step, "peer", 1) for rank, step, _ in places]


def test_a_steady_step_makes_at_most_three_round_trips(cluster):
    def after(step):
        run = cluster.start(GPT, "--steps", step + 1, hold_after=f"step {step} ")
        run.await_lines(f"step {step} ")
        status = [run.rank(rank) for rank in range(2)]
        assert run.wait().succeeded
        return status

    for early, late in zip(after(11), after(31), strict=True):
        assert 0 < late["round_trips"] - early["round_trips"] <= 3 * 20
        assert late["calls"] - early["calls"] > 100 * 20
