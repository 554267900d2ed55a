"""A pipeline's failed stage replays alone, against the messages that it had received."""

import os
import signal
from contextlib import closing
from types import SimpleNamespace

import pytest

from mulligan.agent import log_reader
from mulligan.agent.trainer import Attach, LocalTrainer, new_files
from mulligan.coordinator.stages import crossing, sending
from mulligan.protocol.messages import Alone, Restore
from mulligan.protocol.points import Count, Point
from mulligan.protocol.trainer import StageState
from tests.harness.cluster import Cluster, wait_for
from tests.harness.descriptors import open_files
from tests.harness.tiers import variation, variations
from tests.recovery.test_layouts import status_when_held

STEPS = {"STEPS": "9"}
RARE_SNAPSHOTS = "--snapshot-every", "1000"


@pytest.fixture(scope="module")
def cluster():
    # The last snapshot is the validation's, which ends step 1.
    with Cluster("--copy-budget", "0", *RARE_SNAPSHOTS, environment=STEPS) as cluster:
        yield cluster


def told(result, field):
    return [entry[field] for entry in result.recoveries]


def faults_on(first, middle, last):
    return [
        f"sticky:rank={middle},step=3,phase=forward",
        f"kill:rank={first},step=4,phase=optimizer",
        f"sticky:rank={last},step=5,phase=backward",
        f"kill:rank={middle},step=7,phase=collective",
    ]


@pytest.mark.parametrize(
    ("command", "stages"),
    [
        ("send_and_receive deep norm", [[0], [1], [2], [3]]),
        *variations(
            ("send_and_receive deep eager large", [[0], [1], [2], [3]]),
            ("send_and_receive norm", [[0, 2], [1, 3], [0, 2], [1, 3]]),
            ("pipeline deep", [[0], [1], [2], [3]]),
            ("pipeline deep 1f1b eager clip", [[0], [1], [2], [3]]),
            ("pipeline tensor 1f1b", [[0, 1], [0, 1], [2, 3], [2, 3]]),
            ("pipeline sharded interleaved", [[0, 1], [0, 1], [2, 3], [2, 3]]),
        ),
    ],
)
def test_only_the_failed_stage_replays(cluster, command, stages):
    result = cluster.survives(*command.split(), ranks=4, faults=faults_on(0, 2, 3))
    assert told(result, "replayed_ranks") == [stages[rank] for rank in (2, 0, 3, 2)], str(result)
    assert all(told(result, "exact")) and len(result.named("fault")) == 4, str(result)
    assert told(result, "steps_replayed")[1] == 3, str(result)


@variation
@pytest.mark.parametrize("command", ["pipeline deep 1f1b", "send_and_receive deep"])
def test_so_it_does_with_no_flags(command):
    with Cluster(*RARE_SNAPSHOTS, environment=STEPS) as cluster:
        result = cluster.survives(*command.split(), ranks=4, faults=faults_on(0, 1, 3))
    assert told(result, "replayed_ranks") == [[1], [0], [3], [1]], str(result)


@variation
def test_room_is_made_for_messages_that_span_pages(cluster):
    faults = ["kill:rank=1,step=4,phase=optimizer"]
    result = cluster.survives("send_and_receive", "huge", "eager", "norm", faults=faults)
    assert told(result, "replayed_ranks") == [[1]] and told(result, "steps_replayed") == [3], str(result)


def messages_file(proxy):
    return next(iter(open_files(proxy, "-messages")))


def test_a_damaged_message_sends_every_stage_back(cluster):
    expected = cluster.clean("send_and_receive")
    run = cluster.start("send_and_receive", hold_after="step 4")
    proxy = status_when_held(run, 4)[1]["proxy_pid"]
    with messages_file(proxy).open("r+b") as file:
        # After the page's header, each step has two headers and 1,024 bytes. These are step 3's.
        file.seek(32 + 2 * (1024 + 64) + 32 + 100)
        file.write(b"\x00\x00\x80\x3f")
    os.kill(proxy, signal.SIGKILL)
    wait_for(lambda: run.events("recovered"), "the recovery")
    result = run.wait()
    assert result.succeeded and result.lines == expected, str(result)
    assert told(result, "replayed_ranks") == [[0, 1]] and "replayed alone" in told(result, "reason")[0]


def test_so_does_a_second_fault(cluster):
    faults = ["kill:rank=1,step=4,phase=backward", "kill:rank=1,phase=recovery"]
    result = cluster.survives("send_and_receive", faults=faults)
    assert told(result, "replayed_ranks") == [[0, 1]], str(result)


@variation
def test_messages_keep_to_the_budget_and_go_with_the_next_snapshot():
    faults = ["kill:rank=1,step=21,phase=backward", "kill:rank=1,step=25,phase=backward"]
    flags = "--log-budget", "16MiB", "--snapshot-every", "22", "--validate-every", "1000"
    with Cluster(*flags, environment={"STEPS": "27"}) as cluster:
        expected = cluster.clean("send_and_receive", "large")
        run = cluster.start("send_and_receive", "large", faults=faults, hold_after="step 18")
        assert messages_file(status_when_held(run, 18)[1]["proxy_pid"]).stat().st_size == 16 << 20
        result = run.wait()
    assert result.succeeded and result.lines == expected, str(result)
    assert told(result, "replayed_ranks") == [[0, 1], [1]] and len(result.named("fault")) == 2, str(result)


@variation
@pytest.mark.parametrize("flags", [(), ("--no-validate",)])
def test_where_kernels_vary_no_stage_replays_what_the_others_have_used(flags):
    varying = {"MULLIGAN_SIM_NONDETERMINISTIC": "1"}
    with Cluster(*flags, "--snapshot-every", "4", environment=varying) as cluster:
        run = cluster.start(
            "send_and_receive", faults=["kill:rank=0,step=6,phase=backward"], hold_after="step 4"
        )
        sizes = [messages_file(rank["proxy_pid"]).stat().st_size for rank in status_when_held(run, 4)]
        result = run.wait()
    assert all(sizes) if flags else sizes == [0, 0]
    assert result.succeeded and told(result, "replayed_ranks") == [[0, 1]], str(result)
    assert ("replayed alone" in told(result, "reason")[0]) == bool(flags), str(result)


def test_a_hang_in_a_stages_replay_cannot_pass_for_collectives_that_do_not_match(monkeypatch):
    """Its ranks may be at different calls between stages, and those are not counted."""
    found = {"world": {7: "ncclAllReduce of 4 bytes"}}
    monkeypatch.setattr(log_reader, "latest_collectives", lambda *_: found)
    attach, watcher = Attach(os.getpid(), 0, 0, [0], {}), SimpleNamespace(close=lambda: None)
    with closing(LocalTrainer(1, None, attach, new_files(4 << 20), watcher, None)) as trainer:
        trainer.send(Restore(Point(800), False, (), (), frozenset(), 0, alone=Alone(Point(80), None)))
        trainer.shared.dispatched = 400
        assert not trainer.latest_collectives(())
        trainer.shared.dispatched = 800
        assert trainer.latest_collectives(()) == found


def test_a_job_that_is_no_pipeline_keeps_nothing(cluster):
    run = cluster.start("tensor_parallel", hold_after="step 2")
    sizes = [messages_file(rank["proxy_pid"]).stat().st_size for rank in status_when_held(run, 2)]
    assert run.wait().succeeded and sizes == [0, 0]


def test_communicators_cross_stages_if_they_have_two_ranks_of_one_pipeline():
    """Ranks 0, 1 and 2 are one pipeline, and 3, 4 and 5 its replica."""

    def counts_of(rank, steps):
        replica, place = divmod(rank, 3)
        neighbours = tuple(steps * (abs(peer - place) == 1) for peer in range(3))
        return {
            "world": Count(6, steps, 0, rank),
            f"pipeline {replica}": Count(3, 1, steps, place, neighbours),
            f"scattered once {place}": Count(2, steps, 1, replica, (replica, 1 - replica)),
            f"all-to-all {place}": Count(2, 0, steps, replica, (steps, steps)),
        } | ({f"ends {replica}": Count(2, steps, 0, place // 2)} if place != 1 else {})

    stages = [StageState() for _ in range(6)]
    for steps in (1, 2):
        counts = {rank: counts_of(rank, steps) for rank in range(6)}
        senders = {name for rank in range(6) for name in sending(stages[rank], counts[rank])}
    assert crossing(counts, senders) == {"world", "pipeline 0", "pipeline 1", "ends 0", "ends 1"}
