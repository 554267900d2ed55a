"""Compiles the simulated GPU's library. Run as a script, it builds in place."""

import os
import shlex
import subprocess
from pathlib import Path

import vendor_headers

ROOT = Path(__file__).resolve().parent.parent
SOURCES: list[Path] = sorted((ROOT / "simulator").glob("*.c"))
LIBRARY = "libmulligan_sim.so"


def flags() -> list[str]:
    """The compiler's flags, which clang-tidy needs too."""
    includes = [part for folder in vendor_headers.include_dirs() for part in ("-isystem", str(folder))]
    return ["-std=gnu11", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", *includes]


def build(package_dir: Path) -> None:
    """Puts the library into `package_dir`, the `mulligan_sim` folder."""
    package_dir.mkdir(parents=True, exist_ok=True)
    # Running processes keep the old file mapped, so it is replaced and not overwritten.
    unfinished = package_dir / f"{LIBRARY}.{os.getpid()}"
    command = [
        *shlex.split(os.environ.get("CC", "cc")),
        *flags(),
        *("-O3", "-fPIC", "-shared", "-pthread", "-fvisibility=hidden", "-fno-strict-aliasing"),
        "-Wl,-Bsymbolic,-z,defs,-z,nodelete,-soname,libcuda.so.1",
        *map(str, SOURCES),
        *("-ldl", "-o", str(unfinished)),
    ]
    if subprocess.run(command, check=False).returncode:
        raise SystemExit("cannot build the simulated GPU: the compiler's messages are above")
    unfinished.replace(package_dir / LIBRARY)


if __name__ == "__main__":
    build(ROOT / "python" / "mulligan_sim")
