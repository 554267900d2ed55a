"""The operator samples and the distributed tests that PyTorch's wheel ships, through shim and proxy."""

import json
import re
import sys
from pathlib import Path

from tests.harness.shell import Shell

HERE = Path(__file__).parent
# They draw random numbers or return memory that nobody wrote, so only shapes and types can be compared.
UNREPEATABLE = re.compile(
    r"cauchy|exponential|geometric|(log_)?normal|uniform|rand|bernoulli|multinomial|(new_)?empty"
    r"|nn\.functional\.(fractional_max_pool|rrelu|\w*dropout|multi_head_attention_forward)"
)
# In evaluation, CUDA's kernels return the saved statistics and the CPU's return empty tensors.
OTHER_SHAPES = {"native_batch_norm", "_native_batch_norm_legit"}


def verdicts(folder, script, gpus):
    """A refusal stops the job, and the next job goes on after that entry."""
    results, shell = folder / "results", Shell(folder)
    while True:
        before = results.read_text() if results.exists() else ""
        job = shell.start("run", "--sim-gpus", gpus, "--", sys.executable, HERE / script, results)
        errors = job.communicate()[1]
        if job.returncode == 0:
            return {name: (verdict, detail) for name, verdict, detail in map(json.loads, results.open())}
        assert results.exists() and results.read_text() != before, errors[-4000:]


def test_the_operator_samples_match_the_cpu(tmp_path):
    found = verdicts(tmp_path, "operator_samples.py", 1)
    comparable = {
        name: result
        for name, result in found.items()
        if result[0] != "no sample" and not (result[0] == "values" and UNREPEATABLE.match(name))
    }
    others = {name: result for name, result in comparable.items() if result[0] != "matches"}
    print(
        f"{len(comparable) - len(others)} of {len(comparable)} comparable entries match; the others: {others}"
    )
    assert {name for name, (verdict, _) in others.items() if verdict != "raises"} <= OTHER_SHAPES
    assert len(comparable) > 600 and len(others) <= 0.05 * len(comparable)


def test_the_distributed_tests_pass(tmp_path):
    found = verdicts(tmp_path, "collective_tests.py", 2)
    passed = [name for name, (verdict, _) in found.items() if verdict == "passes"]
    print(f"{len(passed)} of {len(found)} tests pass")
    assert {name: detail for name, (verdict, detail) in found.items() if verdict == "fails"} == {}
    assert len(passed) > 130
