"""Faults that raise no error: flipped bits, wrong arithmetic and NaNs."""

import random

import pytest

from tests.harness.cluster import Cluster
from tests.harness.tiers import variation, variations

GPUS, MOST_RANKS = 15, 3


@pytest.fixture(scope="module")
def shared():
    with Cluster("--validate-every", "1000", gpus=GPUS) as cluster:
        cluster.first_gpu = 0
        yield cluster


@pytest.fixture
def cluster(shared):
    """A GPU that has corrupted data is remembered, so the next test gets others, or a new machine."""
    gpus, seen = range(shared.first_gpu, shared.first_gpu + MOST_RANKS), len(shared.events())
    shared.variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
    machine = shared.process
    yield shared
    if any(entry.get("certain") for entry in shared.events()[seen if shared.process is machine else 0 :]):
        shared.first_gpu = gpus.stop % GPUS
        if not shared.first_gpu:
            shared.stop()


def findings(result):
    return [(entry["fault"], entry["ranks"], entry["step"], entry["source"]) for entry in result.recoveries]


def causes(result):
    return [entry["cause"] for entry in result.named("inquiry")]


def digests(lines):
    return [line for line in lines if not line.startswith("step")]


def mends(cluster, script, ranks, faults):
    """The weights are the fault-free ones, and the journal names just the steps that printed wrong values."""
    expected = cluster.clean(script, ranks=ranks)
    result = cluster.run(script, ranks=ranks, faults=faults)
    assert result.succeeded and len(result.named("injected")) == len(faults), str(result)
    assert digests(result.lines) == digests(expected) != [], str(result)
    wrong = {int(ours.split()[1]) for ours, true in zip(result.lines, expected, strict=True) if ours != true}
    assert wrong == {step for entry in result.recoveries for step in entry["affected_steps"]}, str(result)
    return result


LAYOUTS = [("plain", 2, "peer"), ("plain", 3, "peer"), ("fsdp2", 2, "memory"), ("plain", 1, "memory")]
MORE = [
    ("fsdp1", 2, "memory"),
    ("zero", 2, "memory"),
    ("changed_weights", 2, "memory"),
    ("run_ahead", 2, "peer"),
]


@pytest.mark.parametrize(
    ("script", "ranks", "source", "seed"),
    [
        *((*layout, 0) for layout in LAYOUTS[1:]),
        *variations((*LAYOUTS[0], 0), *((*layout, seed) for layout in LAYOUTS for seed in range(1, 5))),
        *variations(*((*layout, 5) for layout in MORE)),
    ],
)
def test_a_bit_flips_on_each_rank_in_turn(cluster, script, ranks, source, seed):
    dice = random.Random(f"{script} {ranks} {seed}")
    strikes = list(
        zip(dice.sample(range(ranks), ranks), sorted(dice.sample(range(1, 6), ranks)), strict=True)
    )
    phases = "forward", "backward"
    faults = [f"bitflip:rank={rank},step={step},phase={dice.choice(phases)}" for rank, step in strikes]
    result = cluster.survives(script, ranks=ranks, faults=faults)
    assert findings(result) == [("bitflip", [rank], step, source) for rank, step in strikes], str(result)
    assert all(entry["affected_steps"] == [] for entry in result.recoveries)


@pytest.mark.parametrize("ranks", [2, *variations(3)])
def test_a_flip_inside_the_update_spreads_and_is_undone(ranks):
    """A snapshot is due right after each flip, and the second comes just before the weights are read."""
    with Cluster("--snapshot-every", "1", gpus=ranks) as cluster:
        faults = ["bitflip:rank=0,step=3,phase=optimizer", "bitflip:rank=1,step=7,phase=optimizer"]
        result = mends(cluster, "plain", ranks, faults)
        assert findings(result) == [("bitflip", [0], 3, "memory"), ("bitflip", [1], 7, "memory")], str(result)


def test_with_a_number_of_steps_a_rank_without_a_replica_replays_them_all():
    with Cluster("--sdc-every", "3", gpus=2) as cluster:
        result = mends(cluster, "fsdp2", 2, ["bitflip:rank=1,step=3,phase=optimizer"])
        assert findings(result) == [("glitch", [1], 3, "memory")], str(result)
        assert "runs every step twice" in cluster.said() and 4 in result.recoveries[0]["affected_steps"]
        assert "values that the script read in step" in result.said


def test_state_that_an_update_has_yet_to_write_is_not_compared(cluster):
    result = cluster.run("late_optimizer")
    assert result.succeeded and not result.named("inquiry"), str(result)
    result = mends(cluster, "late_optimizer", 2, ["bitflip:rank=1,step=6"])
    assert [entry["ranks"] for entry in result.recoveries] == [[1]], str(result)


def test_a_loud_fault_may_follow_a_flip_that_was_found_before_the_update(cluster):
    faults = ["bitflip:rank=1,step=4", "kill:rank=0,step=6"]
    result = cluster.survives("read_before_step", faults=faults)
    assert findings(result) == [("bitflip", [1], 4, "peer"), ("kill", [0], 6, "peer")], str(result)
    assert [entry["affected_steps"] for entry in result.recoveries] == [[], []]


@variation
def test_a_count_from_corrupt_weights_never_reaches_the_script(cluster):
    cluster.survives("reads_low_bits", faults=["bitflip:rank=1,step=4"])


def test_wrong_arithmetic_shows_in_a_validation_and_a_second_offence_retires_the_gpu():
    with Cluster("--validate-every", "3", "--spare-gpus", "1", gpus=2) as cluster:
        result = mends(cluster, "plain", 2, ["glitch:rank=1,step=3,phase=forward", "bitflip:rank=1,step=5"])
        assert findings(result) == [("glitch", [1], 3, "memory"), ("bitflip", [1], 5, "peer")], str(result)
        (move,) = result.named("moved")
        assert (move["ranks"], move["retired"], move["reason"]) == ([1], 1, "has corrupted data twice")


@pytest.mark.parametrize(
    ("script", "ranks", "phase", "source"),
    [
        ("read_before_step", 2, "forward", "own"),
        ("plain", 2, "forward", "memory"),
        *variations(("plain", 1, "forward", "memory"), ("read_before_step", 1, "forward", "memory")),
        *variations(("fsdp2", 2, "forward", "memory"), ("run_ahead", 2, "forward", "memory")),
        *variations(("plain", 2, "backward", "memory")),
    ],
)
def test_a_nan_that_does_not_come_back_never_reaches_the_script(cluster, script, ranks, phase, source):
    result = cluster.survives(script, ranks=ranks, faults=[f"nan:rank={ranks - 1},step=4,phase={phase}"])
    ((fault, named, step, used),) = findings(result)
    assert (fault, step, used, causes(result)) == ("nan", 4, source, ["hardware"]), str(result)
    assert ranks - 1 in named and "so the GPU is at fault" in result.said


@pytest.mark.parametrize(("arguments", "ranks", "step"), [(("total",), 2, 4), *variations(((), 1, 45))])
def test_nor_does_one_that_is_in_the_weights_by_the_time_it_is_read(cluster, arguments, ranks, step):
    result = cluster.survives("silent_loop", *arguments, ranks=ranks, faults=[f"nan:step={step}"])
    assert causes(result) == ["hardware"], str(result)


@pytest.mark.parametrize(
    ("check", "ranks", "phase"),
    [
        (("scaler",), 2, "forward"),
        (("scaler", "fused"), 2, "forward"),
        (("assert",), 2, "forward"),
        (("vote",), 2, "forward"),
        (("vote",), 1, "forward"),
        (("print",), 1, "forward"),
        *variations((("scaler",), 2, "backward"), (("scaler",), 1, "forward"), (("assert",), 1, "forward")),
        *variations((("skip",), 2, "backward"), ((), 2, "forward")),
    ],
)
def test_nor_does_a_flag_that_tells_of_it(cluster, check, ranks, phase):
    fault = f"nan:rank={ranks - 1},step=4,phase={phase}"
    result = cluster.survives("checks_for_nan", *check, ranks=ranks, faults=[fault])
    assert [entry["fault"] for entry in result.recoveries] == ["nan"] and causes(result) == ["hardware"]


@pytest.mark.parametrize("check", ["scaler", *variations("assert", "skip")])
def test_a_flag_for_the_scripts_own_nan_reaches_it(cluster, check):
    result = cluster.run("checks_for_nan", check, "own")
    assert result.succeeded == (check != "assert") and not result.recoveries, str(result)
    assert causes(result) == ["script"] and "the model produced it" in result.said, str(result)


@pytest.mark.parametrize(
    ("where", "ranks"), [((), 2), (("loss",), 2), *variations((("gradient",), 2), (("loss",), 1), ((), 1))]
)
def test_a_nan_of_the_scripts_own_is_left_alone(cluster, where, ranks):
    result = cluster.run("own_nan", *where, ranks=ranks)
    assert result.succeeded and not result.recoveries and causes(result) == ["script"], str(result)
    assert result.named("inquiry")[0]["step"] == 4 and "the model produced it" in result.said
    assert any("nan" in line for line in result.lines)


@variation
def test_left_alone_means_the_bits_of_a_job_that_is_not_checked(cluster):
    cases = [("own_nan",), ("own_nan", "loss"), ("nudged_weights",), ("nudged_weights", "update")]
    with Cluster("--sdc-every", "off", gpus=2) as unchecked:
        for case in cases:
            result = unchecked.run(*case)
            assert not result.named("inquiry") and result.lines == cluster.clean(*case), str(result)


@pytest.mark.parametrize(("where", "ranks"), [((), 2), (("update",), 2), ((), 1)])
def test_a_script_may_write_one_ranks_weights(cluster, where, ranks):
    result = cluster.run("nudged_weights", *where, ranks=ranks)
    assert result.succeeded and not result.named("fault") and not result.said, str(result)
    assert causes(result) == ["script"], str(result)


@variation
def test_a_suspicion_does_no_harm_where_kernels_vary():
    with Cluster(gpus=2, environment={"MULLIGAN_SIM_NONDETERMINISTIC": "1"}) as cluster:
        result = cluster.run("nudged_weights", ranks=1)
        assert result.succeeded and causes(result) == ["script"], str(result)
        result = cluster.run("plain", faults=["bitflip:rank=1,step=4"])
        assert result.succeeded and findings(result) == [("bitflip", [1], 4, "peer")], str(result)
        assert len(set(digests(result.lines))) == 1
