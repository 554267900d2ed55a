"""The command that the check runs, once with Mulligan and once without. It starts each check's ranks.

Each line of its input is a request. Ranks are forked, so that PyTorch is imported once. Results go through
files in the request's folder, which outlive a crash and mean the same after CRIU has rewound the processes.
"""

import faulthandler
import gc
import importlib
import json
import os
import runpy
import signal
import sys
import time
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

SHOW_STACKS = signal.SIGUSR1
RELEASE = "release"
_POLL_SECONDS = 0.01
# Optimizers and deterministic mode would import the last two in every rank.
_IMPORTED_ONCE = ("mulligan.gpu_check.jobs", "torch._dynamo", "torch._inductor.config")


@dataclass(frozen=True)
class Program:
    target: str
    """A script's path, or `module:function` within this package."""
    arguments: tuple[int | str, ...] = ()
    ranks: int = 1
    environment: dict[str, str] = field(default_factory=dict)
    fresh: bool = False
    """In a new interpreter, which has not imported PyTorch."""


def await_file(path: Path) -> None:
    while not path.exists():
        time.sleep(_POLL_SECONDS)


def publish(path: Path, data: bytes) -> None:
    """Whoever sees the file sees all of it."""
    aside = path.with_name(f".{path.name}")
    aside.write_bytes(data)
    aside.replace(path)


def _run(program: Program) -> None:
    if os.sep in program.target:
        sys.argv = [program.target, *map(str, program.arguments)]
        sys.path.insert(0, os.path.dirname(program.target))
        runpy.run_path(program.target, run_name="__main__")
    else:
        module, function = program.target.split(":")
        getattr(importlib.import_module(f"mulligan.gpu_check.{module}"), function)(*program.arguments)


def _be_rank(program: Program, rank: int) -> int:
    """The rank stays alive until it is released, because its log ends with it."""
    folder, failure = Path.cwd(), ""
    faulthandler.enable()
    faulthandler.register(SHOW_STACKS)
    publish(folder / f"pid.{rank}", b"%d" % os.getpid())
    try:
        _run(program)
    except BaseException as error:
        if not (isinstance(error, SystemExit) and not error.code):
            traceback.print_exc()
            failure = f"{type(error).__name__}: {error}".strip().splitlines()[0]
    sys.stdout.flush()
    sys.stderr.flush()
    publish(folder / f"ended.{rank}", failure.encode(errors="replace"))
    await_file(folder / RELEASE)
    return bool(failure)


def _become_rank(program: Program, folder: Path, rank: int) -> NoReturn:
    try:
        os.chdir(folder)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for descriptor, name in ((1, "out"), (2, "err")):
            os.dup2(os.open(f"{name}.{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644), descriptor)
        if program.ranks > 1:
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(program.ranks), LOCAL_RANK="0")
            # NCCL refuses two ranks on one GPU unless they claim to be on different hosts.
            os.environ.update(NCCL_HOSTID=f"gpu-check-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
            os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=str(folder / f"nccl.{rank}.%p"))
        os.environ.update(program.environment)
        if program.fresh:
            command = [sys.executable, "-m", __spec__.name, json.dumps(vars(program)), str(rank)]
            os.execv(sys.executable, command)
        os._exit(_be_rank(program, rank))
    finally:
        traceback.print_exc()
        os._exit(1)


def _import_once() -> None:
    # With this, asking whether there is a GPU does not start CUDA, which no fork would survive.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    gc.disable()
    for name in _IMPORTED_ONCE:
        importlib.import_module(name)
    gc.freeze()  # or each rank would copy every page of PyTorch's objects
    gc.enable()
    del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]


def _serve() -> None:
    for line in sys.stdin:
        request = json.loads(line)
        program, folder = Program(**request["program"]), Path(request["folder"])
        if not program.fresh:
            _import_once()
        ranks = {os.fork() or _become_rank(program, folder, rank): rank for rank in range(program.ranks)}
        while ranks:
            pid, status = os.wait()
            if pid in ranks:
                publish(folder / f"exit.{ranks.pop(pid)}", b"%d" % os.waitstatus_to_exitcode(status))


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(_be_rank(Program(**json.loads(sys.argv[1])), int(sys.argv[2])))
    _serve()
