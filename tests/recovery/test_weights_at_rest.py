"""Weights are checked at every step, and nothing that was computed from corrupt ones is handed on."""

import pytest

from tests.harness.cluster import Cluster
from tests.harness.tiers import variation, variations
from tests.recovery.test_corruption import causes, findings, mends


@pytest.fixture(scope="module")
def cluster():
    """With spares for the GPUs that corrupt data twice."""
    with Cluster("--validate-every", "1000", "--spare-gpus", "12", gpus=2) as cluster:
        yield cluster


def test_a_job_of_one_rank_is_checked_at_every_step(cluster):
    result = cluster.survives("plain", 60, ranks=1, faults=["bitflip:step=45"])
    assert findings(result) == [("bitflip", [0], 45, "memory")], str(result)


def test_so_are_its_frozen_weights(cluster):
    """The injection strikes the first block, which is then a frozen one."""
    result = cluster.survives("frozen_weights", "nudged", ranks=1, faults=["bitflip:step=6"])
    assert causes(result) == ["script", "hardware"], str(result)


@pytest.mark.parametrize(
    ("arguments", "ranks", "source"), [((), 1, "memory"), ((), 2, "peer"), (("sharded",), 2, "memory")]
)
def test_no_rank_is_handed_a_loss_from_corrupt_weights(cluster, arguments, ranks, source):
    fault = f"bitflip:rank={ranks - 1},step=14"
    result = cluster.survives("plateau", *arguments, ranks=ranks, faults=[fault])
    assert findings(result) == [("bitflip", [ranks - 1], 14, source)], str(result)


@pytest.mark.parametrize(
    ("how", "ranks", "fault"),
    [
        ("converted", 1, "bitflip:step=4"),
        ("gathered", 2, "bitflip:rank=1,step=4"),
        ("converted", 2, "bitflip:rank=0,step=3,phase=optimizer"),
    ],
)
def test_nor_does_it_save_them_after_the_last_update(cluster, how, ranks, fault):
    result = cluster.survives("indirect_save", how, ranks=ranks, faults=[fault])
    assert causes(result) == ["hardware"], str(result)


def test_a_replica_does_not_hand_on_a_bit_that_flipped_in_its_update(cluster):
    faults = ["bitflip:rank=0,step=5,phase=optimizer", "kill:rank=1,step=5,phase=optimizer"]
    result = cluster.survives("plain", faults=faults)
    assert findings(result) == [("kill", [1], 5, "memory")], str(result)


def test_a_second_model_is_checked_and_validated_whatever_the_script_did_to_the_first(cluster):
    result = mends(cluster, "two_models", 2, ["bitflip:rank=1,step=8,phase=optimizer"])
    assert findings(result) == [("bitflip", [1], 8, "memory")], str(result)
    assert [entry["step"] for entry in result.named("validated")] == [1, 7], str(result)


def test_a_tensor_that_the_script_once_wrote_is_still_checked(cluster):
    result = cluster.survives("nudged_weights", ranks=1, faults=["bitflip:step=6"])
    assert causes(result) == ["script", "hardware"], str(result)


@pytest.mark.parametrize("ranks", [1, *variations(2)])
def test_a_script_may_read_a_loss_from_weights_that_it_then_puts_back(cluster, ranks):
    result = cluster.run("swapped_weights", ranks=ranks)
    assert result.succeeded and not result.named("fault") and not result.said, str(result)
    assert not causes(result), str(result)


@pytest.mark.parametrize(
    ("how", "ranks", "fault"),
    [
        ("lookahead", 1, "bitflip:step=6"),
        ("clipped", 1, "bitflip:step=6,phase=backward"),
        ("reloaded", 1, "bitflip:step=6"),
        ("rebinding", 1, "bitflip:step=6,phase=backward"),
        *variations(
            ("lookahead", 1, "bitflip:step=3"),
            ("clipped", 1, "bitflip:step=6,call=3"),
            ("averaged", 2, "bitflip:rank=1,step=6"),
        ),
    ],
)
def test_a_flip_is_found_in_a_step_in_which_the_script_writes_or_frees_weights(cluster, how, ranks, fault):
    result = cluster.survives("written_weights", how, ranks=ranks, faults=[fault])
    assert causes(result).count("hardware") == 1, str(result)


def is_stopped_for_a_wrong_value(result):
    (fault,), (stopped,) = result.named("fault"), result.named("stopped")
    assert (fault["fault"], fault["ranks"], result.codes, result.recoveries) == ("bitflip", [1], None, [])
    return (
        "in step 4 the script read a value" in stopped["reason"]
        and "`mulligan export --job-dir" in stopped["reason"]
    )


def test_a_job_that_has_read_a_value_from_corrupt_weights_is_saved_and_stopped(cluster):
    result = cluster.run("reads_the_norm", faults=["bitflip:rank=1,step=4"])
    assert is_stopped_for_a_wrong_value(result), str(result)


@variation
def test_or_goes_back_to_a_checkpoint():
    with Cluster("--checkpoint-every", "3", gpus=2) as cluster:
        result = cluster.survives("reads_the_norm", faults=["bitflip:rank=1,step=4"])
        assert [entry["source"] for entry in result.recoveries] == ["disk"], str(result)
