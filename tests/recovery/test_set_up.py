"""Slow is not hung: connecting, contexts and libraries that each take longer than the hang timeout."""

import pytest

from tests.harness.cluster import GPT, Cluster
from tests.harness.tiers import variation, variations

HANG_TIMEOUT, SLOW = 2, 3


def slow(*costs):
    setting = ",".join(f"{name}={SLOW}" for name in costs)
    return Cluster("--hang-timeout", str(HANG_TIMEOUT), gpus=2, environment={"MULLIGAN_SIM_COSTS": setting})


def check_one_fault(result):
    assert [(entry["fault"], entry["ranks"]) for entry in result.named("fault")] == [("kill", [1])], str(
        result
    )
    assert not result.named("stalled") and not result.named("timeout"), str(result)
    assert result.recoveries[0]["source"] == "peer"


def test_slow_connecting_is_no_hang_at_the_start_or_in_a_recovery():
    """The recovery also outlasts the script's own timeout."""
    with slow("connection") as cluster:
        result = cluster.survives("short_timeout", faults=["kill:rank=1,step=5,phase=backward"])
    check_one_fault(result)
    assert result.recoveries[0]["seconds"] > SLOW


@variation
@pytest.mark.parametrize("cost", ["library", *variations("driver", "context", "communicator")])
def test_a_new_proxys_slow_start_is_no_hang_and_no_timeout(cost):
    with slow(cost) as cluster:
        check_one_fault(cluster.survives("short_timeout", faults=["kill:rank=1,step=5,phase=backward"]))


@variation
def test_slow_connecting_is_no_hang_while_the_device_waits_for_a_message():
    with slow("connection") as cluster:
        assert cluster.clean("posted_receive") == [f"received {[3.0] * 4}"] * 2


@variation
def test_the_modules_handles_and_plans_that_are_made_while_nccl_sets_up_give_the_same_bits():
    with slow("communicator") as cluster:
        flags = "--bf16", "--steps", 5, "--layers", 1, "--batch", 2
        check_one_fault(cluster.survives(GPT, *flags, faults=["kill:rank=1,step=3,phase=backward"]))


@variation
def test_a_slow_abort_costs_no_rank_its_context():
    with Cluster("--hang-timeout", "8", gpus=2, environment={"MULLIGAN_SIM_COSTS": "abort=4"}) as cluster:
        check_one_fault(cluster.survives("plain", faults=["kill:rank=1,step=5,phase=backward"]))
