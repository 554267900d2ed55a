"""A step is the script's iteration, however many optimizers it has, and nothing is saved between them."""

from pathlib import Path

import pytest
import torch

from mulligan.checkpoints.export import assembly
from mulligan.checkpoints.store import open_verified
from tests.harness.cluster import Cluster, wait_for
from tests.harness.tiers import variation, variations


def assert_exports(run, path, step):
    """All that the script itself saved after that many iterations. Returns the notes."""
    output, exported_step, notes = assembly.export(
        [open_verified(Path(path))], None, run.folder / "exported.pt"
    )
    exported = torch.load(output)
    models, optimizers = torch.load(run.folder / f"own-{step}.pt", map_location="cpu")
    assert exported_step == step
    torch.testing.assert_close(exported.get("models", [exported["model"]]), models, rtol=0, atol=0)
    for own in filter(None, (each["state"] for each in optimizers)):
        assert any(is_equal(each["state"], own) for each in exported["optimizers"])
    return notes[:-1]  # the last is in every export


def is_equal(state, other):
    (values, layout), (others, other_layout) = map(torch.utils._pytree.tree_flatten, (state, other))
    return layout == other_layout and all(map(torch.equal, values, others))


@pytest.fixture(scope="module")
def cluster():
    with Cluster(
        "--checkpoint-every", "3", "--copy-budget", "0", "--snapshot-every", "1000", gpus=2
    ) as cluster:
        yield cluster


# With `rare_gan`, a second model steps for the first time just where the checkpoint had seemed due.
@pytest.mark.parametrize(
    ("kind", "ranks"),
    [("muon", 2), ("rare_gan", 2), *variations(("gan", 2), ("in_backward", 1), ("wrapper", 1))],
)
def test_checkpoints_faults_and_the_journal_count_iterations(cluster, kind, ranks):
    faults = ["kill:step=4,phase=backward"]
    options = {"ranks": ranks, "faults": faults, "environment": {"STEPS": "5"}, "hold_after": "digest"}
    run = cluster.start("iterations", kind, **options)
    run.await_lines("digest")
    (checkpoint,) = wait_for(lambda: run.events("checkpoint"), "the checkpoint")
    assert run.rank(0)["step"] == 5
    assert {call["step"] for call in cluster.client.read_log(0)["calls"]} <= {4, 5}
    result = run.wait()
    assert result.succeeded and checkpoint["step"] == 3, str(result)
    assert not assert_exports(run, checkpoint["path"], 3)
    assert [entry["step"] for name in ("injected", "fault") for entry in result.named(name)] == [4, 4]
    (validated,) = result.named("validated")
    assert (validated["step"], validated["result"]) == (2 if kind == "rare_gan" else 1, "passed")
    (recovery,) = result.recoveries
    assert (recovery["source"], recovery["steps_replayed"]) == (("peer", 1) if ranks == 2 else ("memory", 2))


@variation
def test_a_gpu_that_is_lost_between_two_optimizers_exports_a_whole_step():
    with Cluster(gpus=2) as cluster:
        expected = cluster.clean("iterations", "gan")
        run = cluster.start("iterations", "gan", faults=["lost:rank=1,step=4,phase=optimizer"])
        (suspended,) = run.wait().named("suspended")
        assert suspended["step"] == 4
        assert_exports(run, suspended["path"], 4)
        cluster.resume("--sim-gpus", 3)
        assert run.wait().lines == expected
