"""What the vendor's software and hardware take, and where each figure comes from."""

import math
import os
from array import array
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    value: float
    unit: str
    what: str
    source: str


# `Costs` in simulator/costs.h has the same fields, in this order.
TABLE = {
    "driver": Cost(0.5, "s", "`cuInit`", "estimate: what nvtrust issue 113 calls usual"),
    "context": Cost(
        0.3, "s", "a context", "estimate: twice the 0.13 to 0.15 s of a laptop's GPU in openqmc issue 109"
    ),
    "module": Cost(0.005, "s/MiB", "loading a module", "estimate"),
    "library": Cost(0.1, "s", "a math library's first handle", "estimate"),
    "plan": Cost(
        1.0,
        "s",
        "a plan that cuDNN compiles",
        "measured without a GPU: cuDNN took 1.8 to 2.2 s for attention's forward and backward plans",
    ),
    "communicator": Cost(0.66, "s", "an init or a split", "8 ranks in nccl-tests issue 273"),
    "connection": Cost(
        0.7,
        "s",
        "a communicator's first collective, and the first message to or from each peer",
        "a first send between H100s in NCCL issue 1487, where another machine took 0.21 s",
    ),
    "abort": Cost(
        0.5, "s", "`ncclCommAbort`", "estimate: it joins threads that poll for 0.5 s (NCCL's `proxy.cc`)"
    ),
    "pin": Cost(
        0.34, "s/GiB", "pinning host memory", "8 GiB in 2.7 to 2.8 s on an H100 host in Dynamo issue 13710"
    ),
    "unpin": Cost(0.18, "s/GiB", "unpinning it", "estimate: unmapping alone, measured without a GPU"),
    "queue": Cost(
        1024,
        "launches",
        "what a stream holds before a launch blocks",
        "about 1,000 in Stack Overflow question 53970187",
    ),
    "launch": Cost(4, "us", "the caller's CPU for a launch", "4 to 5 us in the same question"),
    "group": Cost(
        50,
        "us",
        "how long a non-blocking NCCL group is in progress",
        "measured without a GPU: starting and joining a thread, as NCCL's `group.cc` does for each",
    ),
    "kernel": Cost(2, "us", "the device's time for any launch, besides the rates below", "estimate"),
    "product": Cost(50, "TFLOPS", "a matrix product", "estimate: a round figure for an H100 in fp32"),
    "memory": Cost(3000, "GB/s", "the device's memory", "estimate: a round figure for an H100's HBM3"),
    "host": Cost(50, "GB/s", "a copy to or from the host", "estimate: a round figure for PCIe 5"),
    "peer": Cost(300, "GB/s", "a collective or a message", "estimate: a round figure for NVLink 4"),
}
# These are free unless they are asked for. The queue is always finite, and only the timed mode uses the rest.
OPTIONAL = tuple(name for name, cost in TABLE.items() if cost.unit in ("s", "s/MiB", "s/GiB"))
_LARGEST = 1e9  # seconds that still fit in 64 bits of nanoseconds


def parse(setting: str, timed: bool = False) -> dict[str, float]:
    """The figures under a value of MULLIGAN_SIM_COSTS."""
    entries = [entry.strip() for entry in setting.split(",")] if setting else []
    everything = timed or "1" in entries
    figures = {name: cost.value if everything or name not in OPTIONAL else 0 for name, cost in TABLE.items()}
    for entry in entries:
        if entry in ("0", "1"):
            continue
        name, equals, text = entry.partition("=")
        problem = f"MULLIGAN_SIM_COSTS={setting}: "
        if not equals or name not in TABLE:
            raise ValueError(f"{problem}'{entry}' is neither 1 nor NAME=VALUE for one of {', '.join(TABLE)}")
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        least = {"launches": 1, "TFLOPS": 0.001, "GB/s": 0.001}.get(TABLE[name].unit, 0)
        if not least <= value <= _LARGEST:
            raise ValueError(f"{problem}{name} needs a number of {TABLE[name].unit} from {least} to 1e9")
        figures[name] = value
    return figures


def scaled(factor: float) -> str:
    """Entries for MULLIGAN_SIM_COSTS under which each pinned byte counts as `factor` bytes."""
    return ",".join(f"{name}={cost.value * factor}" for name, cost in TABLE.items() if cost.unit == "s/GiB")


def read(folder: Path) -> dict[str, float]:
    """The figures of the machine that was started in `folder`."""
    return dict(zip(TABLE, array("d", (folder / "costs").read_bytes()), strict=True))


def choose(folder: Path) -> None:
    """Leaves the figures that the environment asks for in a machine's folder. A client reads them once."""
    figures = parse(os.environ.get("MULLIGAN_SIM_COSTS", ""), os.environ.get("MULLIGAN_SIM_TIMED") == "1")
    (folder / "costs").write_bytes(array("d", figures.values()).tobytes())
