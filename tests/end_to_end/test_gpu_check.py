"""`make gpu-check`, on the simulator."""

import json
import sys

import pytest

from mulligan.hardware.bench import Failed
from mulligan.hardware.checks import all_checks, judge_overhead
from tests.harness.cluster import ROOT
from tests.harness.shell import Shell


def test_every_check_passes_and_a_failure_leaves_its_calls(tmp_path):
    shell, results = Shell(tmp_path), tmp_path / "results"
    # It fails only under Mulligan, and the check that comes after it must still run.
    (tmp_path / "ipc.py").write_text(
        "import os, torch\nprint(torch.ones(1, device='cuda').item())\n"
        "if 'MULLIGAN_COPY_BUDGET' in os.environ: torch.ones(1, device='cuda').storage()._share_cuda_()\n"
    )
    flags = "--sim-gpus", 1, "--slowness", 4, "--results", results, "--script", "ipc.py"
    job = shell.start(*flags, program=(sys.executable, ROOT / "scripts/gpu_check.py"))
    table = job.communicate()[0]
    verdicts = dict(line.split()[:2] for line in table.splitlines()[1:-2])
    assert verdicts == {check.name: "passed" for check in all_checks()} | {"ipc.py": "FAILED"}, table
    assert job.returncode == 1 and "cudaIpcGetMemHandle" in table and "on the simulator" in table
    (trace,) = results.glob("ipc.py/*/calls.0.json")
    assert "cudaLaunchKernel" in {call["name"] for call in json.loads(trace.read_text())["calls"]}
    assert not shell.end_leftovers()


def test_overhead_is_judged_beyond_the_noise():
    assert "+1.5%" in judge_overhead((0.099, 0.101), 0.1015)
    with pytest.raises(Failed, match=r"\+3.0%"):
        judge_overhead((0.099, 0.101), 0.103)
