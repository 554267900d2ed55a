"""With --redundant-stages, a stage whose GPU is taken goes on at its neighbour. These are on one node."""

import os
import signal

import pytest
from mulligan._native import ffi, lib

from mulligan.protocol.channel import CHANNEL_BYTES, map_file
from tests.harness.cluster import Cluster, wait_for
from tests.harness.descriptors import open_files
from tests.harness.tiers import variation
from tests.recovery.test_layouts import status_when_held

DEEP = "send_and_receive", "deep"


@pytest.fixture(scope="module")
def cluster():
    with Cluster("--redundant-stages", "--snapshot-every", "1000") as cluster:
        yield cluster


def neighbours(run):
    return [run.rank(rank)["neighbour"] for rank in range(run.ranks)]


def moves(events):
    return [(each["ranks"], each["gpu"], each["shared"]) for each in events]


@variation
def test_a_stage_goes_on_at_its_neighbour_and_leaves_when_its_gpu_is_back(cluster):
    expected = cluster.clean(*DEEP, ranks=4)
    run = cluster.start(*DEEP, ranks=4, hold_after="step 4")
    status_when_held(run, 4)
    wait_for(lambda: neighbours(run) == [1, 0, 3, 2], "the neighbours")
    assert (run.rank(2)["neighbour_step"], run.rank(2)["neighbour_lacking_bytes"]) == (2, 0)
    cluster.sabotage("vanish", 2)
    (recovered,) = wait_for(lambda: run.events("recovered"), "the recovery")
    assert moves(run.events("moved")) == [([2], 3, True)] and recovered["replayed_ranks"] == [2]
    wait_for(lambda: neighbours(run) == [1, 0, 1, 1], "other neighbours")
    cluster.sabotage("repair", 2)
    wait_for(lambda: run.events("migrated"), "the move off the shared GPU")
    assert sorted(run.rank(rank)["gpu"] for rank in range(4)) == [0, 1, 2, 3]
    result = run.wait()
    assert result.succeeded and result.lines == expected, str(result)


def channel_of(proxy):
    path = next(iter(open_files(proxy, "-channel")))
    with path.open("r+b") as file:
        return ffi.cast("mg_channel *", map_file(file.fileno(), CHANNEL_BYTES))


@variation
def test_a_stage_whose_device_waits_for_a_message_is_in_a_bubble(cluster):
    expected = cluster.clean("send_and_receive")
    run = cluster.start("send_and_receive", hold_after="step 3")
    first, last = channels = [channel_of(rank["proxy_pid"]) for rank in status_when_held(run, 3)]
    for channel in channels:
        channel.marks_bubbles = True
    assert not last.in_bubble
    os.kill(run.pids[0], signal.SIGSTOP)
    with (run.folder / "hold").open("r+b", buffering=0):
        try:
            wait_for(lambda: last.in_bubble, "the bubble")
            assert last.activity == lib.MG_BUSY and not first.in_bubble
        finally:
            os.kill(run.pids[0], signal.SIGCONT)
        result = run.wait()
    assert result.succeeded and result.lines == expected and not last.in_bubble, str(result)


@variation
def test_a_job_with_no_pipeline_is_told_so_and_shares_no_gpu():
    with Cluster("--redundant-stages", gpus=2) as cluster:
        result = cluster.run("tensor_parallel", faults=["lost:rank=1,step=6,phase=backward"])
    assert "--redundant-stages has no effect" in result.said and result.codes is None, str(result)
    assert result.named("injected") and not (result.named("neighbours") or result.named("moved")), str(result)


def test_a_gpu_is_lost_before_any_message_and_is_still_away_at_a_rewind():
    """In the checkpoint, rank 1 has its device 1 on the only GPU that is left."""
    faults = "lost:rank=0,step=0,phase=forward", "trainer:rank=1,step=6,phase=backward"
    with Cluster("--redundant-stages", "--checkpoint-every", "4", gpus=2) as cluster:
        result = cluster.survives("send_and_receive", faults=faults)
    assert moves(result.named("moved")) == [([0], 1, True)], str(result)
    assert result.recoveries[-1]["source"] == "disk", str(result)


@variation
def test_a_rewind_to_a_checkpoint_from_before_the_loss():
    faults = "lost:rank=1,step=5,phase=forward", "trainer:rank=0,step=7,phase=backward"
    with Cluster("--redundant-stages", "--checkpoint-every", "4", gpus=2) as cluster:
        result = cluster.survives("send_and_receive", faults=faults)
    assert moves(result.named("moved")) == [([1], 0, True)] * 2, str(result)
    assert result.recoveries[-1]["source"] == "disk", str(result)


@variation
def test_the_stages_of_a_pipeline_with_no_gpu_left_go_to_those_of_another():
    faults = "lost:rank=0,step=4,phase=forward", "lost:rank=2,step=6,phase=forward"
    with Cluster("--redundant-stages", environment={"MULLIGAN_SIM_PLACEMENT": "0"}) as cluster:
        result = cluster.survives("pipeline", ranks=4, faults=faults)
    first, *later = moves(result.named("moved"))
    assert first == ([0], 2, True) and sorted(gpu for _, gpu, _ in later) == [1, 3], str(result)


@variation
@pytest.mark.parametrize("command", [DEEP, ("pipeline", "deep", "1f1b"), (*DEEP, "early")])
def test_a_stage_and_its_neighbour_are_taken_in_one_step(command):
    with Cluster("--redundant-stages", environment={"MULLIGAN_SIM_PLACEMENT": "0"}) as cluster:
        faults = [f"lost:rank={rank},step=4,phase=forward" for rank in (0, 1)]
        result = cluster.survives(*command, ranks=4, faults=faults)
    last = {each["ranks"][0]: each["gpu"] for each in result.named("moved")}
    assert last.keys() == {0, 1} and sorted(last.values()) == [2, 3], str(result)


@variation
def test_a_spare_serves_before_the_neighbour():
    with Cluster("--redundant-stages", "--spare-gpus", "1", gpus=2) as cluster:
        result = cluster.survives("send_and_receive", faults=["lost:rank=1,step=4,phase=backward"])
    assert moves(result.named("moved")) == [([1], 2, False)], str(result)


@variation
def test_a_neighbour_with_no_room_is_none():
    with Cluster("--redundant-stages", gpus=2, environment={"MULLIGAN_SIM_MEMORY": "128M"}) as cluster:
        result = cluster.run("send_and_receive", faults=["lost:rank=1,step=6,phase=backward"])
    assert "no neighbour stands ready for ranks 0" in result.said and "memory for two" in result.said, str(
        result
    )
    assert result.codes is None and not result.named("moved"), str(result)
