"""Unmodified PyTorch on the simulated GPU, against the CPU."""

import json
import re
from pathlib import Path

import pytest

HERE = Path(__file__).parent
LOOPS = re.findall(r"@loop.*\ndef (\w+)", (HERE / "jobs" / "loops.py").read_text())


@pytest.fixture(scope="module")
def loops(run_job):
    return dict(map(json.loads, run_job("loops.py").splitlines()))


@pytest.fixture(scope="module")
def failures(run_job):
    return dict(map(json.loads, run_job("failures.py").splitlines()))


@pytest.fixture(scope="module")
def ranks(start_job, tmp_path_factory):
    arguments = (HERE.parent.parent / "examples" / "gpt.py", tmp_path_factory.mktemp("store") / "file")
    jobs = [start_job("distributed.py", *arguments, RANK=rank, LOCAL_RANK=rank) for rank in "01"]
    return [json.loads(job.communicate(timeout=180)[0]) for job in jobs]


@pytest.mark.parametrize("name", LOOPS)
def test_the_numbers_are_the_cpus(loops, name):
    assert loops[name] is None, loops[name]


@pytest.mark.parametrize(
    ("mistake", "exception", "line"),
    [
        ("index_out_of_range", "device-side assert", "mulligan-sim: device-side assert in aten::"),
        ("blocking_launch", "device-side assert", "mulligan-sim: device-side assert in aten::"),
        ("target_out_of_range", "device-side assert", "mulligan-sim: device-side assert in aten::nll_loss"),
        ("failed_assert", "device-side assert", "mulligan-sim: device-side assert in aten::_assert_async"),
        ("freed_memory", "illegal memory access", ""),
        (
            "operator_without_a_cpu_kernel",
            "not supported",
            "mulligan-sim: cannot compute aten::_fused_dropout",
        ),
        ("kernel_outside_any_operator", "not supported", "mulligan-sim: cannot run .*spin_kernel"),
    ],
)
def test_a_mistake_reaches_the_script(failures, mistake, exception, line):
    seen, printed = failures[mistake]
    assert exception in seen
    assert re.search(line, printed)


@pytest.mark.parametrize(("way", "tolerance"), [("ddp", 1e-4), ("fsdp", 1e-4), ("bf16", 2e-2)])
def test_the_example_trains_as_on_the_cpu(ranks, way, tolerance):
    for rank in ranks:
        losses, expected = ([float(text) for text in rank[key][:-1]] for key in (way, "cpu"))
        assert len(losses) == 4
        assert losses == pytest.approx(expected, abs=tolerance)


def test_dropout_repeats_bit_for_bit(ranks):
    assert ranks[0]["dropout"] == ranks[0]["dropout again"] != ranks[0]["ddp"]
    assert ranks[0]["dropout"][-1] == ranks[1]["dropout"][-1]


def test_synchronized_batch_norm_equals_one_large_batch(ranks):
    assert all(error < 1e-5 for rank in ranks for error in rank["batch norm"])
