"""Runs the distributed tests in PyTorch's wheel on two NCCL ranks: `collective_tests.py RESULTS [TEST...]`.

A line of RESULTS is a test, its verdict and a detail, and a test's last line counts. Tests that are there
already are skipped, so a job that was stopped can be run again.
"""

import json
import multiprocessing
import os
import sys
import unittest
from pathlib import Path
from unittest import mock

# Counting GPUs through NVML does not start CUDA, so the ranks can be forked and need not import again.
os.environ.update(BACKEND="nccl", WORLD_SIZE="2", PYTORCH_NVML_BASED_CUDA_CHECK="1")

sys.modules["torchvision"] = None  # with it, some tests also train ResNet-50 on images of a megapixel

from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend  # noqa: E402

RESULTS = Path(sys.argv[1])
TOO_HEAVY = {"test_ddp_uneven_inputs"}  # hundreds of convolutions of a megapixel


class Tests(TestDistBackend, DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)


def record(name, verdict, detail):
    with RESULTS.open("a") as file:
        print(json.dumps([name, verdict, detail[-1500:]]), file=file)


def judge(name):
    result = unittest.TestResult()
    if name in TOO_HEAVY:
        return "skipped", "it would take the simulator hours"
    if getattr(getattr(Tests, name), "__unittest_skip__", False):
        return "skipped", getattr(Tests, name).__unittest_skip_why__
    unittest.TestSuite([Tests(name)]).run(result)
    if problems := result.errors + result.failures:
        return "fails", problems[0][1]
    return ("skipped", result.skipped[0][1]) if result.skipped else ("passes", "")


# Setting a test up would start CUDA too. Only the ranks may see the GPUs.
hidden = mock.patch("torch.cuda.is_available", return_value=False)
hidden.start()
os.register_at_fork(after_in_child=hidden.stop)
done = {json.loads(line)[0] for line in RESULTS.read_text().splitlines()} if RESULTS.exists() else set()
for name in sys.argv[2:] or unittest.defaultTestLoader.getTestCaseNames(Tests):
    if name not in done:
        record(name, "fails", "the job ended")
        record(name, *judge(name))
