"""Kernels whose low bits vary from run to run, and replays whose answers are not those of the first run."""

import os
import signal
import subprocess

import pytest
import torch

from tests.harness.cluster import MULLIGAN, Cluster, script_path, wait_for
from tests.harness.tiers import variation, variations
from tests.recovery.test_weights_at_rest import is_stopped_for_a_wrong_value

VARYING = {"MULLIGAN_SIM_NONDETERMINISTIC": "1"}


@pytest.fixture(scope="module")
def cluster():
    with Cluster(
        "--validate-every", "1000", "--snapshot-every", "1000", gpus=2, environment=VARYING
    ) as cluster:
        yield cluster


def goes_on(cluster, *command, faults, **options):
    """With one recovery for each fault, and no other fault in the journal."""
    result = cluster.run(*command, faults=faults, **options)
    assert result.succeeded and len(result.named("injected")) == len(faults), str(result)
    assert len(result.named("fault")) == len(result.recoveries) == len(faults), str(result)
    assert all(entry["drifted_values"] for entry in result.recoveries), str(result)
    assert not any("nan" in line for line in result.lines) and not result.named("inquiry"), str(result)
    return result


def test_a_replay_compares_all_of_a_large_download(cluster):
    """Each step has one product, which a replay repeats by chance one time in eight."""
    goes_on(cluster, "drifting_download", faults=["kill:step=6,phase=backward"], ranks=1)


def starting(result, word):
    return [line for line in result.lines if line.startswith(word)]


def line_of(script, text):
    lines = script_path(script).read_text().splitlines()
    return f"{script}.py:{next(number for number, line in enumerate(lines, 1) if text in line)}"


def test_a_long_replay_goes_through_every_kind_of_read(cluster):
    faults = ["kill:step=40,phase=backward"]
    result = goes_on(cluster, "reads_everything", ranks=1, faults=faults, environment={"STEPS": "42"})
    assert result.recoveries[0]["steps_replayed"] > 30 and len(starting(result, "step")) == 42
    assert [entry["result"] for entry in result.named("validated")] == ["inconclusive"]


def test_so_does_a_short_one_and_replicas_stay_equal(cluster):
    faults = ["kill:rank=1,step=3,phase=backward", "kill:rank=0,step=13,phase=backward"]
    result = goes_on(cluster, "reads_everything", faults=faults, environment={"STEPS": "14"})
    assert [entry["source"] for entry in result.recoveries] == ["peer"] * 2, str(result)
    first, second = starting(result, "digest")
    assert first == second


@pytest.mark.parametrize("ranks", [2, *variations(1)])
def test_what_the_script_has_read_is_put_back_unless_that_would_part_the_ranks(cluster, ranks):
    result = goes_on(cluster, "reads_low_bits", ranks=ranks, faults=["kill:step=5,phase=backward"])
    assert starting(result, "tallies") == ["tallies agree True"] * ranks
    assert len(set(starting(result, "shared"))) == len(set(starting(result, "digest"))) == 1


def test_what_is_put_back_agrees_with_all_that_goes_with_it(cluster):
    result = goes_on(cluster, "decides", faults=["kill:step=5,phase=optimizer"])
    assert starting(result, "wrong") == ["wrong 0"] * 2
    assert len(set(starting(result, "shared"))) == len(set(starting(result, "digest"))) == 1


@pytest.mark.parametrize("chosen_by", ["argmax", "mask"])
def test_samples_reach_the_experts_that_the_script_has_counted_them_for(cluster, chosen_by):
    result = goes_on(cluster, "routing", chosen_by, ranks=1, faults=["kill:step=6"])
    assert starting(result, "misrouted") == ["misrouted 0"]


def test_counts_that_are_only_logged_may_be_read_in_the_middle_of_a_forward_pass(cluster):
    faults, environment = ["kill:step=10,phase=backward"], {"STEPS": "11"}
    goes_on(cluster, "logs_counts", ranks=1, faults=faults, environment=environment)


def test_a_look_at_the_scripts_own_nan_ends_no_job(cluster):
    result = cluster.run("rare_class", ranks=1)
    assert result.succeeded and not result.named("fault") and "nan" in result.lines[5], str(result)
    assert [entry["cause"] for entry in result.named("inquiry")] == ["script"], str(result)
    result = cluster.run("routing", "nan", ranks=1)
    assert result.succeeded and not result.named("fault") and "nan" in result.lines[5], str(result)
    assert [entry["cause"] for entry in result.named("inquiry")] == ["unknown"], str(result)
    assert starting(result, "misrouted") == ["misrouted 0"]


def test_a_nan_that_does_not_come_back_is_undone_and_nobody_is_blamed(cluster):
    result = cluster.run("plain", ranks=1, faults=["nan:step=4,phase=forward"])
    assert result.succeeded and not any("nan" in line for line in result.lines), str(result)
    assert [entry["fault"] for entry in result.recoveries] == ["nan"], str(result)
    assert not result.named("fault")[0]["certain"] and "no GPU is blamed" in result.said


def test_nor_are_the_decisions_that_were_made_from_it_put_back(cluster):
    result = cluster.run("decides", ranks=1, faults=["nan:step=4,phase=forward"])
    assert result.succeeded and [entry["fault"] for entry in result.recoveries] == ["nan"], str(result)
    assert starting(result, "wrong") == ["wrong 0"]


def test_kernels_that_begin_to_vary_after_the_validation_stop_nothing(cluster):
    result = goes_on(cluster, "varies_later", ranks=1, faults=["kill:step=7"])
    assert [entry["result"] for entry in result.named("validated")] == ["passed", "inconclusive"]


def test_replicas_that_a_replay_has_given_different_values_do_not_train_on(cluster):
    run = cluster.start("scales_by_a_read", hold_after="rank 1 will read in step 4")
    run.await_lines("rank 0 has read in step 4", 1)
    os.kill(run.rank(1)["proxy_pid"], signal.SIGKILL)
    (recovery,) = wait_for(lambda: run.events("recovered"), "the recovery")
    result = run.wait()
    assert recovery["drifted_values"] and result.codes is None and not result.named("inquiry"), str(result)
    reason = result.named("stopped")[0]["reason"]
    assert "stopped matching in step 4" in reason and "`mulligan export --job-dir" in reason, reason


def test_calls_that_no_longer_fit_save_the_job_and_name_the_line(cluster, tmp_path):
    result = cluster.run("routing", ranks=1, faults=["kill:step=6"])
    assert result.codes is None and not result.recoveries, str(result)
    reason = result.named("stopped")[0]["reason"]
    assert "no longer fit" in reason and line_of("routing", "# the counts") in reason, reason
    assert "read in step " in reason and "Traceback" not in result.errors + result.said
    subprocess.run([MULLIGAN, "export", "--job-dir", cluster.job_dir, "-o", tmp_path / "out.pt"], check=True)
    assert torch.load(tmp_path / "out.pt")["model"]["router.weight"].shape == (32, 16)


@variation
def test_or_go_back_to_a_checkpoint():
    flags = "--checkpoint-every", "4", "--snapshot-every", "1000"  # so that the replay has steps to drift in
    with Cluster(*flags, gpus=1, environment=VARYING) as cluster:
        result = cluster.run("routing", ranks=1, faults=["kill:step=7"])
        assert result.succeeded and [entry["source"] for entry in result.recoveries] == ["disk"], str(result)
        assert starting(result, "misrouted") == ["misrouted 0"]


def test_a_deterministic_job_must_replay_exactly():
    with Cluster("--validate-every", "1000", "--snapshot-every", "1000", gpus=1) as cluster:
        faults = ["glitch:step=28,phase=forward", "kill:step=34"]
        result = cluster.run("plain", ranks=1, faults=faults, environment={"STEPS": "36"})
        assert result.codes is None and len(result.named("injected")) == 2, str(result)
        reason = result.named("stopped")[0]["reason"]
        assert "read in step 28" in reason and "are deterministic" in reason, reason


def test_a_guard_that_the_replay_would_have_needed_is_not_passed_over(cluster):
    result = cluster.run("overflows_later", ranks=1, faults=["kill:step=6"])
    assert result.codes is None and not result.recoveries, str(result)
    assert line_of("overflows_later", "isfinite") in result.named("stopped")[0]["reason"]


def test_a_value_from_corrupt_weights_is_told_from_one_that_has_drifted(cluster):
    result = cluster.run("read_before_step", faults=["bitflip:rank=0,step=4,phase=backward"])
    assert result.succeeded and [entry["fault"] for entry in result.recoveries] == ["bitflip"], str(result)
    result = cluster.run("reads_the_norm", faults=["bitflip:rank=1,step=4"])
    assert is_stopped_for_a_wrong_value(result), str(result)
