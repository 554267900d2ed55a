"""Chooses a CRIU. `criu check` passes on releases that fail on this kernel, so each has to prove itself."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from mulligan.criu.driver import Criu
from mulligan.criu.installation import UNPACK_COMMAND, UNPACKED, Installation
from mulligan.errors import Unavailable

_VARIABLE = "MULLIGAN_CRIU"
_CAP_SYS_PTRACE, _CAP_SYS_ADMIN, _CAP_NET_ADMIN = 19, 21, 12
_PROBE_SECONDS = 60


def candidates() -> tuple[list[str], str]:
    """The programs to try, and what to do if none works. This much takes no time."""
    if not _privileged():
        raise Unavailable(
            "CRIU needs root with CAP_SYS_ADMIN, CAP_SYS_PTRACE and CAP_NET_ADMIN; "
            "run as root, and in a container with --privileged"
        )
    if named := os.environ.get(_VARIABLE):
        return [named], f"correct or unset {_VARIABLE}"
    fix = f"install CRIU 4.2 or newer with pycriu, or run `{UNPACK_COMMAND}`"
    if paths := [path for path in (shutil.which("criu"), str(UNPACKED)) if path and os.path.exists(path)]:
        return paths, fix
    raise Unavailable(f"CRIU is not installed; {fix}")


def find() -> Criu:
    """The one that MULLIGAN_CRIU names. Without that, the one on PATH if it works, or the unpacked one."""
    paths, fix = candidates()
    reasons = []
    for path in paths:
        try:
            installation = Installation.at(Path(path))
            return Criu(installation, _probe(installation))
        except Unavailable as error:
            reasons.append(f"{path} does not work here: {error}")
    raise Unavailable("; ".join([*reasons, fix]))


def _privileged() -> bool:
    effective = int(re.findall(rb"CapEff:\t(\w+)", Path("/proc/self/status").read_bytes())[0], 16)
    return all(effective >> bit & 1 for bit in (_CAP_SYS_PTRACE, _CAP_SYS_ADMIN, _CAP_NET_ADMIN))


def _probe(installation: Installation) -> str:
    """Returns its version."""
    command = [sys.executable, "-m", "mulligan.criu.probe", str(installation.pycriu), *installation.command]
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
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(f"a trial dump did not finish in {_PROBE_SECONDS} seconds") from None
    except OSError as error:
        raise Unavailable(f"cannot start a trial dump: {error.strerror}") from None
    if result.stderr.strip() and not result.stdout:
        raise Unavailable(result.stderr.strip().splitlines()[-1])
    if not result.stdout:
        raise Unavailable("a trial dump was killed")
    return result.stdout.strip()
