"""Builds calls.c, and prints what it measures in bursts of the size of a step."""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import torch

_BURST = 4000
_PTX = b""".version 8.0
.target sm_80
.address_size 64
.visible .entry nothing(.param .u64 size, .param .align 8 .b8 functor[240], .param .u64 pointer) { ret; }
"""


def main() -> None:
    source = Path(__file__).with_suffix(".c")
    subprocess.run(
        [os.environ.get("CC", "cc"), "-O2", "-shared", "-fPIC", source, "-o", "calls.so"], check=True
    )
    torch.zeros(1, device="cuda")
    timers, driver = ctypes.CDLL("./calls.so"), ctypes.CDLL("libcuda.so.1")
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    if driver.cuModuleLoadData(ctypes.byref(module), _PTX) or driver.cuModuleGetFunction(
        ctypes.byref(function), module, b"nothing"
    ):
        sys.exit("the kernel did not load")
    timers.time_launches.restype = timers.time_answers.restype = timers.time_appends.restype = ctypes.c_double
    for _ in range(int(sys.argv[1])):
        torch.cuda.synchronize()
        report = {"answer": timers.time_answers(100 * _BURST), "append": timers.time_appends(10 * _BURST)}
        report["launch"] = timers.time_launches(function, _BURST)
        if min(report.values()) < 0:
            sys.exit("a call failed")
        print(json.dumps(report))
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
