"""Finds a CRIU that works here. `criu check` passes on releases that fail, so each does a trial dump."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from mulligan.errors import Unavailable

UNPACKED = Path(sys.prefix) / "lib" / "mulligan-criu"
PROGRAM = "usr/sbin/criu"
_PYCRIU = "usr/lib/python3/dist-packages/pycriu"
_VARIABLE = "MULLIGAN_CRIU"
_CAP_SYS_PTRACE, _CAP_SYS_ADMIN, _CAP_NET_ADMIN = 19, 21, 12
_PROBE_SECONDS = 60


class Criu(NamedTuple):
    command: tuple[str, ...]
    pycriu: Path
    version: str = ""
    """Known once it has passed its trial."""


def candidates() -> tuple[list[str], str]:
    """The programs to try, and the advice to give if none works. This runs no trial, so it is fast."""
    if not _privileged():
        raise Unavailable(
            "CRIU needs root with CAP_SYS_ADMIN, CAP_SYS_PTRACE and CAP_NET_ADMIN; "
            "run as root, and in a container with --privileged"
        )
    if named := os.environ.get(_VARIABLE):
        return [named], f"correct or unset {_VARIABLE}"
    fix = "install CRIU 4.2 or newer with pycriu, or run `python -m mulligan.criu.unpack`"
    if paths := [path for path in (shutil.which("criu"), str(UNPACKED)) if path and os.path.exists(path)]:
        return paths, fix
    raise Unavailable(f"CRIU is not installed; {fix}")


def find() -> Criu:
    """The one that MULLIGAN_CRIU names. Without that, the one on PATH if it works, or the unpacked one."""
    paths, fix = candidates()
    reasons = []
    for path in paths:
        try:
            criu = _locate(Path(path).absolute())
            return criu._replace(version=_probe(criu))
        except Unavailable as error:
            reasons.append(f"{path} does not work here: {error}")
    raise Unavailable("; ".join([*reasons, fix]))


def _privileged() -> bool:
    effective = int(re.findall(rb"CapEff:\t(\w+)", Path("/proc/self/status").read_bytes())[0], 16)
    return all(effective >> bit & 1 for bit in (_CAP_SYS_PTRACE, _CAP_SYS_ADMIN, _CAP_NET_ADMIN))


def _probe(criu: Criu) -> str:
    """Runs the trial dump, and returns CRIU's version."""
    command = [sys.executable, "-m", "mulligan.criu.probe", str(criu.pycriu), *criu.command]
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            cwd="/",
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            timeout=_PROBE_SECONDS,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(f"a trial dump did not finish in {_PROBE_SECONDS} seconds") from None
    except OSError as error:
        raise Unavailable(f"cannot start a trial dump: {error.strerror}") from None
    if not result.stdout:
        raise Unavailable(result.stderr.strip().rpartition("\n")[2] or "a trial dump was killed")
    return result.stdout.strip()


def _locate(path: Path) -> Criu:
    """`path` is a criu program, or a folder of unpacked packages."""
    if path.is_file():
        return Criu((str(path),), _any_pycriu())
    # Its libraries need a newer libc than the system's, and so that libc's loader.
    loader = next(path.glob("usr/lib/*-linux-gnu*/ld-linux*"), None)
    if loader is None or not (path / PROGRAM).is_file():
        raise Unavailable("it is neither a criu program nor a folder with an unpacked one")
    return Criu((str(loader), "--library-path", str(loader.parent), str(path / PROGRAM)), path / _PYCRIU)


def _any_pycriu() -> Path:
    spec = importlib.util.find_spec("pycriu")
    importable = map(Path, spec.submodule_search_locations or ()) if spec else ()
    for folder in (*importable, UNPACKED / _PYCRIU, Path("/", _PYCRIU)):
        if (folder / "rpc_pb2.py").is_file():
            return folder
    raise Unavailable("its Python package, pycriu, is not installed")
