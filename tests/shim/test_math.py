"""The math libraries. The simulator's heuristics change with each proxy, and the low bits with them."""

import subprocess
import sys
from pathlib import Path

import nvidia
import pytest

from tests.harness.cluster import script_path

FAULTS = ["sticky:step=1,phase=backward", "kill:step=5,phase=forward"]
CALLS = {
    "convolution": "cudnnBackendExecute cudnnBatchNormalizationForwardTrainingEx "
    "cudnnBatchNormalizationBackwardEx",
    "recurrent": "cudnnRNNForward cudnnRNNBackwardData_v8 cudnnRNNBackwardWeights_v8",
    "attention": "cudnnBackendExecute",
    "ctc": "cudnnCTCLoss",
    "sampler": "cudnnSpatialTfSamplerForward cudnnSpatialTfSamplerBackward",
    "fourier": "cufftXtExec",
    "solvers": "cusolverDnXpotrf cusolverDnSgesvdjBatched cusolverDnXgeqrf cusolverDnSorgqr",
    "sparse": "cusparseSpMM cusparseSpMV cusparseSDDMM cusparseSbsrmv",
}


def losses(lines):
    return [float(line.split()[2]) for line in lines if line.startswith("step")]


@pytest.mark.parametrize("case", CALLS)
def test_the_library_gives_the_cpus_numbers_and_the_same_bits_after_faults(cluster, case):
    expected = cluster.clean("math_libraries", case, ranks=1)
    on_cpu = cluster.clean("math_libraries", case, "cpu", ranks=1)
    assert losses(expected) == pytest.approx(losses(on_cpu), rel=5e-3 if case == "attention" else 1e-4)
    run = cluster.start("math_libraries", case, ranks=1, faults=FAULTS, hold_after="step 5")
    run.await_lines("step 5")
    logged = {call["name"] for call in cluster.client.read_log(0)["calls"]}
    result = run.wait()
    assert result.succeeded and result.lines == expected and len(result.recoveries) == 2, str(result)
    assert logged >= set(CALLS[case].split())


def test_dropout_states_are_seeded_once(cluster):
    cluster.survives("math_libraries", "recurrent_dropout", ranks=1, faults=FAULTS)


@pytest.mark.parametrize("case", ["convolution", "recurrent"])
def test_a_steady_step_asks_nothing(cluster, case):
    def round_trips(step):
        steps = {"STEPS": str(step + 1)}
        run = cluster.start("math_libraries", case, ranks=1, environment=steps, hold_after=f"step {step}")
        run.await_lines(f"step {step}")
        count = run.rank(0)["round_trips"]
        assert run.wait().succeeded
        return count

    # The script itself waits for its upload and for its loss.
    assert round_trips(15) - round_trips(5) <= 2 * 10


def test_descriptors_answer_as_the_vendors_own_do(cluster):
    paths = "cudnn/lib/libcudnn.so.9", "cu13/lib/libcublasLt.so.13"
    libraries = [Path(nvidia.__path__[0], path) for path in paths]
    expected = subprocess.check_output([sys.executable, script_path("descriptors"), *libraries], text=True)
    assert cluster.clean("descriptors", ranks=1) == expected.splitlines()
