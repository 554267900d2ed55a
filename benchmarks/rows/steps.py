"""What full protection adds to steps of 100 ms, and to those of a 7B model."""

from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.stand import Stand
from benchmarks.stepping import LARGE_MODEL, WARM_UP, for_large_model, step_time, stretches

# Each rank has 1 GB of state. DTensor's Python for 40 layers would take longer than the device's work.
_LAYOUTS = (
    ("DDP", 2, 1e9, ()),
    ("FSDP", 2, 2e9, ("--parallel", "fsdp", "--layers", 8)),
    ("tensor parallel", 2, 2e9, ("--parallel", "tensor", "--layers", 8)),
    ("1 GPU", 1, 1e9, ()),
)
_READS = {"late": "host a step ahead", "after": "loss read after the update", "before": "loss read before it"}
# With no replica, until the room for three snapshots is pinned and their budget's advance is spent.
_LONG_WARM_UP = 400


def _large_model(stand: Stand) -> Figure:
    slower = for_large_model(stand)
    ours, theirs = (stretches(slower, protected, 9, 1, LARGE_MODEL, 2, 8)[0] for protected in (True, False))
    return step_time("step of 1 s, 7B under FSDP (modelled)", ours["seconds"], theirs["seconds"], 1.01)


def measure(stand: Stand) -> Iterator[Figure]:
    for layout, ranks, state, own_flags in _LAYOUTS[: stand.size(len(_LAYOUTS), 1)]:
        if stand.has(ranks):
            flags = "--state", state / stand.size(1, 100), "--read", *_READS, *own_flags
            warm_up = WARM_UP if layout == "DDP" else _LONG_WARM_UP
            ours = stretches(stand, True, 36, len(_READS), flags, ranks, warm_up)
            theirs = stretches(stand, False, 18, len(_READS), flags, ranks)
            for read, with_it, without in zip(_READS.values(), ours, theirs, strict=True):
                yield step_time(f"step, {layout}, {read}", with_it["seconds"], without["seconds"], 1.01)
    if not (stand.quick or stand.real_gpus):
        yield _large_model(stand)
