import os
import random

import pytest

from mulligan.host.memory import MIB
from tests.harness.cluster import Cluster, wait_for
from tests.soak import campaigns

SOAK = bool(os.environ.get("MULLIGAN_SOAK"))
SEED = os.environ.get("MULLIGAN_SOAK_SEED")
FAULTS_A_RUN = 25


@pytest.fixture(scope="module")
def cluster():
    # Sums stay in rank order, so that even a move to a spare must give the same bits.
    flags = "--hang-timeout", "3", "--copy-budget", "0", "--spare-gpus", "12"
    with Cluster(*flags, environment={"MULLIGAN_SIM_PLACEMENT": "0"}) as cluster:
        yield cluster


@pytest.mark.parametrize("kind", ["sticky", "kill"] if SOAK else ["sticky"])
def test_a_fault_at_every_call_of_a_step(cluster, kind):
    calls = range(1, campaigns.calls_in_a_step(cluster) + 1)
    assert len(calls) > 80
    campaigns.sweep(cluster, kind, calls if SOAK else [1, *random.Random(kind).sample(calls, 14), calls[-1]])


@pytest.mark.parametrize("seed", [int(SEED)] if SEED else range(1000 // FAULTS_A_RUN if SOAK else 1))
def test_mixed_faults(cluster, seed):
    campaigns.mixed(cluster, seed, FAULTS_A_RUN)


def test_recoveries_leak_no_memory_and_no_descriptors(cluster):
    """Rank 0 is never struck, so its proxy lives through them all, as do the agent and the trainers."""
    run = cluster.start("plain", environment={"STEPS": "5"}, hold_after="step 3")
    run.await_lines("step 3")
    watched = [cluster.events()[0]["agent_pid"], run.rank(0)["proxy_pid"], *run.pids]

    def after(recoveries):
        while (done := len(run.events("recovered"))) < recoveries:
            cluster.inject(("kill", "sticky", "nccl")[done % 3] + ":rank=1")
            wait_for(lambda done=done: len(run.events("recovered")) > done, "the recovery")
        return [campaigns.footprint(pid) for pid in watched]

    early, late = after(6), after(300 if SOAK else 24)
    for pid, (descriptors, memory), (_, later_memory) in zip(watched, early, late, strict=True):
        assert later_memory <= memory + 4 * MIB
        # A client's connection, the old proxy's pipes or a communicator may not have been closed yet.
        wait_for(
            lambda pid=pid, most=descriptors + 3: campaigns.footprint(pid)[0] <= most, "descriptors to close"
        )
    assert run.wait().succeeded
