"""The checks that measure what the simulator assumes, and the table that sets the two side by side."""

import os
from collections.abc import Mapping

from mulligan.gpu_check.harness import Harness
from mulligan.gpu_check.worker import Program
from mulligan.host.memory import MIB
from mulligan_sim.costs import TABLE

# What the simulator's table has no figure for: the unit, and what it is.
OTHERS = {
    "checksum": ("GB/s", "the proxy's checksum kernel"),
    "small-checksum": ("us", "the same over 256 KiB"),
    "pages": ("s/GiB", "making the pages of a shared file, before they are pinned"),
    "exit": ("s", "the end of a killed process that has a context"),
    "pinned-exit": ("s/GiB", "what pinned memory adds to that"),
    "sockets": ("GB/s", "`peer` between two ranks that share the only GPU, through NCCL's sockets"),
    "download": ("GB/s", "`cpu()` of bfloat16, with Mulligan"),
    "native-download": ("GB/s", "the same without"),
}


def _buffer_bytes(harness: Harness) -> int:
    """Ten times an H100's cache. Outside the timed mode, the simulator really moves every byte."""
    return (4 if harness.simulated and os.environ.get("MULLIGAN_SIM_TIMED") != "1" else 512) * MIB


def _keep(harness: Harness, found: Mapping[str, float]) -> str:
    harness.figures |= found
    return ", ".join(f"{name} {value:.3g}" for name, value in found.items())


def _measure(harness: Harness, program: Program) -> str:
    """Each line is a name and a figure. Those that come before a failure are kept too."""
    run = harness.start_native(program)
    try:
        run.wait().release()
    finally:
        said = (line.partition(" ") for line in run.lines())  # a library may print too
        found = {name: float(value) for name, _, value in said if name in TABLE or name in OTHERS}
        seen = _keep(harness, found)
    return seen


def of_the_device(harness: Harness) -> str:
    return _measure(harness, Program("measurements:device", (_buffer_bytes(harness),), fresh=True))


def of_nccl(harness: Harness) -> str:
    arguments = _buffer_bytes(harness), harness.fact("gpus") == 1
    return _measure(harness, Program("measurements:nccl", arguments, ranks=2, fresh=True))


def of_a_plan(harness: Harness) -> str:
    return _measure(harness, Program("jobs:timed_plan", environment={"CUDA_CACHE_DISABLE": "1"}))


def of_a_download(harness: Harness) -> str:
    program = Program("jobs:timed_download", (4 * MIB if harness.simulated else 512 * MIB,))
    (native,), (protected,) = harness.native(program).lines(), harness.protected(program).wait().lines()
    return _keep(harness, {"download": float(protected), "native-download": float(native)})


def table(measured: Mapping[str, float]) -> str:
    """Empty if nothing was measured."""
    if not measured:
        return ""
    known = [(name, f"{cost.value:g}", cost.unit, cost.what) for name, cost in TABLE.items()]
    known += [(name, "", unit, what) for name, (unit, what) in OTHERS.items()]
    layout = "{:15}  {:>9}  {:>7}  {:8}  {}".format
    lines = [layout("figure", "measured", "assumed", "unit", "what")]
    for name, *rest in known:
        lines.append(layout(name, f"{measured[name]:.4g}" if name in measured else "-", *rest))
    setting = "".join(f",{name}={max(measured[name], 0):.4g}" for name in TABLE if name in measured)
    return "\n".join([*lines, f"To simulate this machine: MULLIGAN_SIM_COSTS=1{setting}"])
