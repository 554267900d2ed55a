"""A `kill -9` of one rank loses one step at most, and the job ends on the fault-free bits."""

import os
import random
import signal
import time

import pytest

from tests.harness.tiers import variation, variations
from tests.user.conftest import Layout, results_in

BACKENDS = ("gloo", "simulator")
STEPS_BETWEEN_KILLS = 10


def summary(result):
    return [(entry["fault"], entry["ranks"], entry["source"]) for entry in result.recoveries]


def assert_one_step_lost_at_most(result):
    """By the script's own account, and by the journal's."""
    furthest = 0
    for words in map(str.split, result.lines):
        if words[0] == "start":
            assert int(words[4]) >= furthest, str(result)
        elif words[0] == "step":
            furthest = max(furthest, int(words[1]))
    assert all(entry["steps_replayed"] <= 1 for entry in result.recoveries), str(result)


def kill_at_random(jobs, job, dice, kills):
    """From outside, each time at a seeded point within a step or two of a seeded step."""
    victims, seen = [], 0
    for number in range(kills):
        victim = dice.randrange(2)
        victims.append(victim)
        seen = jobs.await_line(job, f"start rank {victim}", seen)
        *_, first, _, pid = jobs.lines()[seen].split()
        step = max(int(first), number * STEPS_BETWEEN_KILLS) + dice.randint(1, 4)
        jobs.await_line(job, f"step {step} rank {victim}", seen)
        start = time.monotonic()
        seen = jobs.await_line(job, f"step {step + 1} rank {victim}", seen)
        time.sleep(dice.random() * max(time.monotonic() - start, 0.005))  # this is the moment, not a wait
        os.kill(int(pid), signal.SIGKILL)
    return victims


@pytest.mark.parametrize(
    ("backend", "kills", "torchrun"),
    [("simulator", 1, False), *variations(*((each, 20, True) for each in BACKENDS))],
)
def test_kills_at_seeded_random_moments(jobs, backend, kills, torchrun):
    steps = (kills + 3) * STEPS_BETWEEN_KILLS
    layout = Layout(backend, options=("--steps", steps), torchrun=torchrun)
    expected = jobs.clean(layout)
    job = jobs.launch(layout, f"forward {steps - 1} 0 wait")  # so that it cannot outrun the test
    victims = kill_at_random(jobs, job, random.Random(os.environ.get("MULLIGAN_SOAK_SEED") or 1), kills)
    (jobs.folder / "go").touch()
    result = jobs.result(job)

    assert result.succeeded and results_in(result.lines) == expected, str(result)
    assert summary(result) == [("trainer", [victim], "peer") for victim in victims], str(result)
    assert_one_step_lost_at_most(result)
    assert "Traceback" not in result.errors
    assert result.events[-1]["steps"] == steps
    assert len(list(jobs.folder.glob("checkpoints/*"))) == 2


@pytest.mark.parametrize("backend", ["gloo", *variations("simulator")])
def test_a_kill_inside_the_update_of_one_of_three_ranks(jobs, backend):
    """With three, sums depend on DDP's buckets, which a new process would lay out differently."""
    result = jobs.survives(Layout(backend, ranks=3), "update 3 0 kill")
    assert summary(result) == [("trainer", [0], "peer")]
    assert result.recoveries[0]["steps_replayed"] == 0
    assert result.recoveries[0]["replayed_ranks"] == [0, 1, 2] and result.recoveries[0]["exact"]


@variation
@pytest.mark.parametrize("backend", BACKENDS)
def test_injected_kills_in_every_phase(jobs, backend):
    faults = "kill:step=1", "trainer:rank=1,step=3,phase=backward", "kill:rank=1,step=5,phase=optimizer"
    result = jobs.survives(Layout(backend), flags=[f"--inject={fault}" for fault in faults])
    assert [entry["fault"] for entry in result.named("injected")] == list(faults)
    assert [entry["step"] for entry in result.recoveries] == [1, 3, 5]
    assert_one_step_lost_at_most(result)


@variation
@pytest.mark.parametrize("backend", BACKENDS)
def test_kills_at_the_start_in_a_load_and_at_the_very_end(jobs, backend):
    plans = "import - 1 kill", "backward 2 1 kill", "load - 0 kill", "update 7 1 kill", "end - 0 kill"
    result = jobs.survives(Layout(backend, torchrun=True), *plans, "exit - 0 kill")
    assert [entry["ranks"] for entry in result.named("fault")] == [[1], [1], [0], [1], [0], [0]]
    assert_one_step_lost_at_most(result)


@variation
def test_a_kill_in_the_first_update_starts_again(jobs):
    result = jobs.survives(Layout(), "gate 0 1 kill")
    assert summary(result) == [("trainer", [1], "disk")]
    assert result.recoveries[0]["steps_replayed"] == 1


@variation
def test_a_second_kill_during_the_save_leaves_a_third_replica(jobs):
    result = jobs.survives(Layout(ranks=3), "forward 2 0 kill-while-saving", "backward 4 1 kill")
    assert summary(result) == [("trainer", [0, 1], "peer")]
    assert_one_step_lost_at_most(result)


@variation
def test_the_loss_of_all_replicas_goes_back_to_a_periodic_checkpoint(jobs):
    plans = "forward 4 0 kill-while-saving", "backward 5 1 kill"
    result = jobs.survives(Layout(), *plans, flags=["--checkpoint-every", 3])
    assert summary(result) == [("trainer", [0, 1], "disk")]
    assert result.recoveries[0]["steps_replayed"] == 3


@variation
def test_a_kill_during_a_periodic_save(jobs):
    result = jobs.survives(Layout(), "forward 1 0 kill-while-saving", flags=["--checkpoint-every", 3])
    assert summary(result) == [("trainer", [0], "peer")]
    assert_one_step_lost_at_most(result)


@variation
@pytest.mark.parametrize(
    "layout",
    [
        Layout("simulator", options=("--shard", 2)),
        Layout(options=("--alone",)),
        Layout(options=("--clamp",)),
        Layout(ranks=1),
    ],
    ids=["sharded", "unequal", "changed-outside-the-update", "one-process"],
)
def test_without_a_proven_replica_the_job_goes_back_to_a_periodic_checkpoint(jobs, layout):
    victim = layout.ranks - 1
    flags = "--checkpoint-every", 3, "--inject", f"kill:rank={victim},step=5,phase=backward"
    result = jobs.survives(layout, flags=flags)
    assert summary(result) == [("trainer", [victim], "disk")]
    assert result.recoveries[0]["steps_replayed"] == 3


@variation
def test_shards_with_replicas_are_saved_just_in_time(jobs):
    result = jobs.survives(Layout("simulator", 4, ("--shard", 2)), "backward 3 1 kill", "update 5 2 kill")
    assert summary(result) == [("trainer", [1], "peer"), ("trainer", [2], "peer")]


@variation
def test_a_damaged_checkpoint_is_passed_over(jobs):
    plans = "forward 5 0 damage", "backward 5 0 kill"
    result = jobs.survives(Layout(ranks=1), *plans, flags=["--checkpoint-every", 2])
    assert len(result.named("checkpoint_damaged")) == 1
    assert result.recoveries[0]["steps_replayed"] == 4


@variation
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("action", "source"), [("stop", "peer"), ("freeze", "own")])
def test_a_hang(jobs, backend, action, source):
    plans = "forward 2 0 evaluate", f"backward 4 1 {action}"
    result = jobs.survives(Layout(backend), *plans, flags=["--hang-timeout", 2])
    assert summary(result) == [("hang", [1] if action == "stop" else [0, 1], source)]
    assert_one_step_lost_at_most(result)


@variation
def test_a_device_that_fails(jobs):
    layout = Layout("simulator")
    expected = jobs.clean(layout)
    job = jobs.launch(layout, "backward 4 1 wait")
    jobs.await_line(job, "waiting")
    sabotage = "-m", "mulligan_sim.sabotage", jobs.job_dir / "simulator", "ecc", 1
    assert jobs.call(*sabotage, program=layout.command()[:1]).returncode == 0
    (jobs.folder / "go").touch()
    result = jobs.result(job)
    assert result.succeeded and results_in(result.lines) == expected, str(result)
    assert [(entry["source"], entry["steps_replayed"]) for entry in result.recoveries] == [("peer", 1)]
