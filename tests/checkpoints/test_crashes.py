"""Trainers that crash, fail or are told to end."""

import os
import signal

import pytest

from tests.harness.cluster import Cluster, wait_for
from tests.harness.tiers import variation, variations


@pytest.fixture(scope="module")
def cluster():
    with Cluster(gpus=2) as cluster:
        yield cluster


def start(cluster, *arguments, ranks):
    """With a checkpoint of step 3."""
    run = cluster.start("accidents", *arguments, ranks=ranks, hold_after="step 2")
    run.await_lines("step 2")
    assert cluster.client.checkpoint()["step"] == 3
    return run


def exits(result):
    return [
        (e["ranks"], e["step"], e.get("signal") or f"exit {e['exit_code']}") for e in result.named("exited")
    ]


def own_exits(result, rank):
    return [(step, how) for ranks, step, how in exits(result) if ranks == [rank]]


def about_trainers(result):
    return [line for line in result.said.splitlines() if "'s trainer" in line]


@pytest.mark.parametrize(
    ("accident", "ranks", "how"),
    [
        ("worker", 2, "exit 1"),
        *variations(
            ("segv", 1, signal.SIGSEGV),
            ("segv", 2, signal.SIGSEGV),
            ("worker", 1, "exit 1"),
            ("worker_segv", 1, "exit 1"),
            *(("abort", ranks, signal.SIGABRT) for ranks in (1, 2)),
            *(("oom", ranks, signal.SIGKILL) for ranks in (1, 2)),
        ),
    ],
)
def test_a_crash_is_rewound_exactly_and_then_with_the_scripts_marker(cluster, accident, ranks, how):
    expected = cluster.clean("accidents", "none", "none", ranks=ranks)
    result = start(cluster, accident, "marker", ranks=ranks).wait()
    assert result.succeeded and result.lines == expected, str(result)
    assert [(each["fault"], each["ranks"]) for each in result.named("fault")] == [
        ("trainer", [ranks - 1])
    ] * 2
    assert own_exits(result, ranks - 1) == [(5, how), (5, how), (8, "exit 0")], str(result)
    first, second = about_trainers(result)
    assert "marker" not in first and "marker, which it will find there" in second


@pytest.mark.parametrize(
    ("accident", "precaution"),
    [("abort", "unfinished"), *variations(("oom", "none"), ("segv", "other_work"), ("worker", "unfinished"))],
)
def test_the_same_crash_in_the_same_place_is_left_to_the_launcher(cluster, accident, precaution):
    result = start(cluster, accident, precaution, ranks=2).wait()
    code = {"abort": -signal.SIGABRT, "oom": -signal.SIGKILL, "segv": -signal.SIGSEGV, "worker": 1}[accident]
    assert result.codes == [-signal.SIGKILL, code] and len(result.named("fault")) == 1, str(result)
    assert len(own_exits(result, 1)) == 2 and own_exits(result, 0)[-1][1] == signal.SIGKILL
    rewound, left = about_trainers(result)
    assert "goes back" in rewound and "rank 1" in left and "the script's own crash" in left


@pytest.mark.parametrize(("accident", "step"), [("exception", 5), *variations(("caught_worker", 8))])
def test_a_scripts_error_is_not_rewound_and_nor_is_the_next_attempt_into_this_one(cluster, accident, step):
    result = start(cluster, accident, "none", ranks=1).wait()
    assert result.codes == [1] and exits(result) == [([0], step, "exit 1")], str(result)
    assert len(about_trainers(result)) == 1 and "the script's own error" in result.said
    result = cluster.run("accidents", "segv", "marker", ranks=1)
    assert result.codes == [-signal.SIGSEGV] and not result.named("fault"), str(result)
    assert result.named("restarted") and "since its launcher restarted it" in result.said


def test_a_crash_that_cannot_be_rewound_is_left_to_a_launcher_that_still_runs(cluster):
    run = start(cluster, "segv", "none", ranks=1)
    damaged = list(cluster.job_dir.glob("checkpoints/*/device/*.bin"))
    for path in damaged:
        path.write_bytes(b"damaged")
    result = run.wait()
    assert result.codes == [-signal.SIGSEGV] and not result.named("fault"), str(result)
    assert damaged and "cannot be rewound: there is no intact checkpoint" in result.said
    cluster.stop()


@variation
def test_crashes_in_ever_new_places_are_rewound_three_times(cluster):
    run = start(cluster, "none", "none", ranks=1)
    for step in range(4, 8):
        cluster.inject(f"trainer:step={step}")
    result = run.wait()
    assert result.codes == [-signal.SIGKILL] and len(result.named("fault")) == 3, str(result)
    assert "gone back to step 3 3 times (is the host out of memory?)" in result.said


def test_sigterm_is_a_crash_for_one_rank_and_an_end_for_all(cluster):
    run = start(cluster, "none", "none", ranks=2)
    os.kill(run.pids[1], signal.SIGTERM)
    wait_for(lambda: run.events("recovered"), "the rewind")
    pids = [run.rank(rank)["trainer_pid"] for rank in (0, 1)]
    cluster.process.terminate()  # the launcher dies of it, and leaves its ranks
    cluster.process.wait()
    assert len(run.events("fault")) == 1 and not any(os.path.exists(f"/proc/{pid}") for pid in pids)
    assert (run.events("exited")[-1]["ranks"], run.events("exited")[-1]["signal"]) == ([0, 1], signal.SIGKILL)


@variation
def test_sigterm_for_the_only_rank_ends_it(cluster):
    run = start(cluster, "none", "none", ranks=1)
    os.kill(run.pids[0], signal.SIGTERM)
    result = run.wait()
    assert result.codes == [-signal.SIGTERM] and not result.named("fault"), str(result)
    assert "told to end; `mulligan resume" in result.said
