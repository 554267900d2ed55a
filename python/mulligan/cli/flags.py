"""The flags that commands share, and the notation of their values."""

import re
import shutil
import signal
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

import typer

from mulligan.errors import UsageError
from mulligan.faults import Fault
from mulligan.host import disks
from mulligan.host.memory import format_size, parse_size
from mulligan.job.settings import default_snapshot_memory

MOST_SIMULATED_GPUS = 16
_WARNING_SIGNALS = (
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
)
_NOT_FOR_USER_MODE = (
    "spare_gpus",
    "snapshot_every",
    "snapshot_memory",
    "snapshot_disk",
    "spill_dir",
    "checkpoint_on",
    "log_budget",
    "copy_budget",
    "no_validate",
    "validate_every",
    "sdc_every",
    "move_stragglers",
    "require_protection",
    "on_bad_gpu",
    "share_gpus",
    "nnodes",
    "node_rank",
    "coordinator",
    "secret_file",
    "node_name",
    "spare_nodes",
    "node_timeout",
    "buddy_memory",
    "nodes_per_relay",
)

SimGpus = Annotated[
    int | None, typer.Option(metavar="N", help=f"Run on N simulated GPUs, 1 to {MOST_SIMULATED_GPUS}.")
]
SpareGpus = Annotated[
    int | None, typer.Option(metavar="N", help="Hide N GPUs from the job, to replace any that are lost.")
]
SnapshotMemory = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE", help="Host memory for this node's snapshots; by default half of what is free."
    ),
]
SnapshotDisk = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE", help="Disk for snapshots that exceed that; by default half of what is free."
    ),
]
SpillDir = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The local disk for that; by default $TMPDIR or /var/tmp.")
]
CheckpointEvery = Annotated[
    str | None, typer.Option(metavar="STEPS|auto", help="Steps between checkpoints of the whole job on disk.")
]
CheckpointOn = Annotated[
    str | None,
    typer.Option(metavar="SIGNAL", help="On this signal, suspend the job and exit with status 75."),
]
CheckpointDir = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where checkpoints are; by default in the job folder.")
]
AllowInject = Annotated[bool, typer.Option("--allow-inject", help="Accept faults from `mulligan inject`.")]
Inject = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FAULT", help="A fault, such as kill:rank=1,step=5,phase=backward. May be repeated."
    ),
]
Metrics = Annotated[
    str | None,
    typer.Option(metavar="[HOST:]PORT", help="Serve metrics for Prometheus there; by default on loopback."),
]

_TIME_UNITS = {"d": 86400.0, "h": 3600.0, "min": 60.0, "s": 1.0, "ms": 0.001}


def metrics_address(text: str) -> str:
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdecimal() and len(port) <= 5 and int(port) < 2**16):
        raise UsageError(f"--metrics must be PORT or HOST:PORT, with a port from 0 to 65535, not {text!r}")
    return f"{host or '127.0.0.1'}:{port}"


def check_gpus(sim_gpus: int | None, spare_gpus: int) -> None:
    if sim_gpus is not None and not 1 <= sim_gpus <= MOST_SIMULATED_GPUS:
        raise UsageError(f"--sim-gpus must be from 1 to {MOST_SIMULATED_GPUS}, not {sim_gpus}")
    if spare_gpus < 0:
        raise UsageError(f"--spare-gpus must be 0 or more, not {spare_gpus}")
    if sim_gpus is not None and sim_gpus + spare_gpus > MOST_SIMULATED_GPUS:
        raise UsageError(f"--sim-gpus and --spare-gpus may add up to {MOST_SIMULATED_GPUS} at most")


def check_user_mode(context: typer.Context, planned: Iterable[Fault]) -> None:
    """Refuses what only transparent mode can do."""
    from mulligan.user.agent import injections

    for name in _NOT_FOR_USER_MODE:
        source = context.get_parameter_source(name)
        if source is not None and source.name != "DEFAULT":
            raise UsageError(f"--{name.replace('_', '-')} is not for --mode user; leave it out")
    for fault in planned:
        injections.check(fault)


def size(flag: str, text: str, least: int = 0) -> int:
    try:
        amount = parse_size(text)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None
    if amount < least:
        raise UsageError(f"{flag} must be at least {format_size(least)}, not {format_size(amount)}")
    return amount


def interval(flag: str, text: str) -> int | Literal["auto"]:
    if text == "auto":
        return "auto"
    if not text.isdecimal() or int(text) == 0:
        raise UsageError(f"{flag} must be auto or a positive number of steps, not {text!r}")
    return int(text)


def check_interval(text: str) -> int | Literal["auto", "off"]:
    try:
        return "off" if text == "off" else interval("--sdc-every", text)
    except UsageError:
        raise UsageError(
            f"--sdc-every must be auto, off or a positive number of steps, not {text!r}"
        ) from None


def warning_signal(text: str) -> int:
    for number in _WARNING_SIGNALS:
        if text.upper() in (number.name, number.name.removeprefix("SIG"), str(number.value)):
            return number.value
    names = ", ".join(number.name for number in _WARNING_SIGNALS)
    raise UsageError(f"--checkpoint-on must be one of {names}, not {text!r}")


def writable_folder(flag: str, path: Path) -> Path:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise UsageError(f"{flag}: cannot write in {path}: {error.strerror}") from None
    return path.resolve()


def snapshot_room(
    memory: str | None, disk: str | None, spill_dir: Path | None
) -> tuple[int, int, Path | None]:
    """Bytes of memory, bytes of disk, and the folder on that disk."""
    in_memory = default_snapshot_memory() if memory is None else size("--snapshot-memory", memory)
    on_disk = None if disk is None else size("--snapshot-disk", disk)
    folder = (
        writable_folder("--spill-dir", spill_dir) if spill_dir else disks.local_disk(or_any=bool(on_disk))
    )
    if folder is None:
        if on_disk:
            raise UsageError("--snapshot-disk needs a folder on a local disk; name one with --spill-dir")
        return in_memory, 0, None
    return in_memory, shutil.disk_usage(folder).free // 2 if on_disk is None else on_disk, folder


def duration(flag: str, text: str, may_be_zero: bool = False) -> float:
    """Reads `90`, `250ms`, `1.5 h` or `30min` as seconds."""
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,12})?) *(d|h|min|s|ms)?", text.strip().lower())
    if not match:
        raise UsageError(f"{flag}: {text!r} is not a time; write it like 250ms, 90s, 30min, 12h or 7d")
    if not (float(match[1]) or may_be_zero):
        raise UsageError(f"{flag} must be more than 0")
    return float(match[1]) * _TIME_UNITS[match[2] or "s"]


def format_duration(seconds: float) -> str:
    unit = next((unit for unit, length in _TIME_UNITS.items() if seconds >= 2 * length), "ms")
    count = seconds / _TIME_UNITS[unit]
    return f"{count:,.0f} {unit}" if count >= 100 else f"{count:.3g} {unit}"
