"""Mulligan for a machine that has PyTorch, but no network and no way to build it.

    bundle.py build WHEEL     here: packs the wheel, what it depends on, and CRIU into bundle/
    bundle.py run ARGS...     there: runs `python ARGS...` with all that, and installs nothing

`run` needs only the standard library.
"""

import argparse
import email
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUNDLE = ROOT / "bundle"
_ALREADY_THERE = ("torch", "numpy")
_MOST_BYTES = 48 << 20  # so that it fits in 64 MiB together with the checkout
_GLIBCS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_17", "manylinux2014", "manylinux1")
_CRIU, _ABOUT = "criu.tar.xz", "about.json"


def _requirements(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        name = next(name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
        wanted = email.message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])
    return [
        line
        for line in wanted
        if "extra ==" not in line and re.split(r"[^\w-]", line)[0] not in _ALREADY_THERE
    ]


def build(wheel: Path, python: str) -> None:
    from mulligan.criu.installation import UNPACKED

    with tempfile.TemporaryDirectory(prefix=".bundle-", dir=ROOT) as scratch:
        fresh = Path(scratch, BUNDLE.name)
        download = [sys.executable, "-m", "pip", "--disable-pip-version-check", "download", "--quiet"]
        download += ["--only-binary=:all:", f"--python-version={python}", "--implementation=cp"]
        download += [f"--platform={glibc}_{platform.machine()}" for glibc in _GLIBCS]
        download += [f"--constraint={ROOT / 'constraints.txt'}", f"--dest={fresh}", *_requirements(wheel)]
        if subprocess.run(download, check=False).returncode:
            raise SystemExit(f"cannot build the bundle: pip could not get the wheels for Python {python}")
        shutil.copy(wheel, fresh)
        if UNPACKED.exists():
            with tarfile.open(fresh / _CRIU, "w:xz", preset=1) as archive:
                archive.add(UNPACKED, "criu")
        else:
            print("the bundle has no CRIU, because `make setup` could not get one", file=sys.stderr)
        (fresh / _ABOUT).write_text(json.dumps({"python": python, "machine": platform.machine()}))
        size = sum(file.stat().st_size for file in fresh.iterdir())
        if size > _MOST_BYTES:
            raise SystemExit(f"the bundle would take {size >> 20} MiB, and may take {_MOST_BYTES >> 20}")
        shutil.rmtree(BUNDLE, ignore_errors=True)
        fresh.rename(BUNDLE)
    print(f"{BUNDLE}: {size / 2**20:.1f} MiB, for Python {python} on {platform.machine()}")


def run(arguments: list[str]) -> int:
    if not (BUNDLE / _ABOUT).exists():
        raise SystemExit(f"there is no bundle in {BUNDLE}; run `make bundle` on a machine with a network")
    about = json.loads((BUNDLE / _ABOUT).read_text())
    ours = {"python": "{}.{}".format(*sys.version_info), "machine": platform.machine()}
    if about != ours:
        raise SystemExit(
            "the bundle is for Python {python} on {machine}".format(**about)
            + ", and this is Python {python} on {machine}; use `make bundle BUNDLE_PYTHON={python}`".format(
                **ours
            )
        )
    with tempfile.TemporaryDirectory(prefix="mulligan-bundle-") as scratch:
        site = Path(scratch, "site")
        for wheel in BUNDLE.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        environment = dict(os.environ)
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        if (BUNDLE / _CRIU).exists():
            with tarfile.open(BUNDLE / _CRIU) as criu:
                criu.extraction_filter = lambda member, _: member  # our own, and it has links
                criu.extractall(scratch)
            environment.setdefault("MULLIGAN_CRIU", os.path.join(scratch, "criu"))
        with subprocess.Popen([sys.executable, *arguments], env=environment) as child:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the child too
            signal.signal(signal.SIGTERM, lambda number, _: child.send_signal(number))
            status = child.wait()
    return status if status >= 0 else 128 - status


def main() -> int:
    if sys.argv[1:2] == ["run"]:
        return run(sys.argv[2:])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["build", "run"])
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--python", default="3.12", help="the other machine's version (%(default)s)")
    arguments = parser.parse_args()
    build(arguments.wheel, arguments.python)
    return 0


if __name__ == "__main__":
    sys.exit(main())
