"""Unpacks Debian's CRIU, its libraries and pycriu into a folder, and leaves the system as it is.

Older releases fail on current kernels, so the packages come from a newer suite than most machines run.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from mulligan.criu import debian
from mulligan.criu.installation import PROGRAM, unpacked_folders
from mulligan.errors import MulliganError, say

SUITE = "forky"
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_APT_SECONDS = 300


def unpack(folder: Path, mirror: str | None = None) -> None:
    """The folder appears complete or not at all."""
    if not (mirror or (shutil.which("apt-get") and shutil.which("dpkg-deb"))):
        raise MulliganError("this system has no apt")
    if folder.exists() and any(folder.iterdir()):
        raise MulliganError(f"{folder} is not empty")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=folder.parent) as name:
        work = Path(name).resolve()
        if mirror:
            debian.extract(mirror.rstrip("/"), SUITE, ("criu", "python3-pycriu"), work / "root")
        for package in () if mirror else _download(work):
            _run("dpkg-deb", "--extract", str(package), str(work / "root"))
        for unused in ("usr/share", "etc"):
            shutil.rmtree(work / "root" / unused, ignore_errors=True)
        (work / "root").rename(folder)


def _download(work: Path) -> list[Path]:
    for part in ("lists/partial", "archives/partial", "empty"):
        (work / part).mkdir(parents=True)
    (work / "status").touch()  # With nothing installed, apt fetches every library, down to libc.
    (work / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {_mirror()} {SUITE} main\n")
    # The system's proxies and certificates still apply, but not the commands that it runs after an update.
    (work / "apt.conf").write_text(
        "#clear APT::Update::Pre-Invoke;\n"
        "#clear APT::Update::Post-Invoke;\n"
        "#clear APT::Update::Post-Invoke-Success;\n"
    )
    settings = {
        "Dir::State": work,
        "Dir::State::lists": work / "lists",
        "Dir::State::status": work / "status",
        "Dir::Cache": work,
        "Dir::Cache::archives": work / "archives",
        "Dir::Etc::sourcelist": work / "sources.list",
        "Dir::Etc::sourceparts": work / "empty",
        "Dir::Etc::preferences": work / "status",
        "Dir::Etc::preferencesparts": work / "empty",
        "Acquire::Languages": "none",
        "APT::Update::Error-Mode": "any",
        "Debug::NoLocking": "true",
    }
    apt = ["apt-get", "-qq", "-c", str(work / "apt.conf"), *(f"-o{key}={to}" for key, to in settings.items())]
    _run(*apt, "update")
    _run(*apt, "install", "--download-only", "--no-install-recommends", "criu")
    _run(*apt, "download", "python3-pycriu", folder=work / "archives")  # Without a Python of its own.
    return sorted((work / "archives").glob("*.deb"))


def _mirror() -> str:
    """The Debian archive that apt is set up to use."""
    listing = _run("apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)")
    for line in listing.splitlines():
        release, _, address = line.partition(" ")
        if address.rstrip("/").endswith("debian") and not release.endswith("-security"):
            return address
    raise MulliganError("apt uses no Debian mirror here")


def _run(*command: str, folder: Path | None = None) -> str:
    try:
        result = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_APT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise MulliganError(f"{command[0]} did not finish in {_APT_SECONDS} seconds") from None
    if result.returncode:
        lines = result.stderr.splitlines() or [f"status {result.returncode}"]
        cause = next((line for line in lines if line.startswith("E: ")), lines[-1])
        raise MulliganError(f"{command[0]} failed: {cause.removeprefix('E: ')}")
    return result.stdout


def _default_folder() -> Path:
    shared, own = unpacked_folders()
    return shared if shared.exists() or os.access(shared.parent, os.W_OK) else own


def main() -> int:
    parser = argparse.ArgumentParser(description=f"Unpack Debian {SUITE}'s CRIU for Mulligan to use.")
    parser.add_argument(
        "folder", nargs="?", type=Path, default=_default_folder(), help="default: %(default)s"
    )
    parser.add_argument("--mirror", metavar="URL", help="fetch from this Debian mirror, and not through apt")
    parser.add_argument("--optional", action="store_true", help="exit with 0 even if that is not possible")
    arguments = parser.parse_args()
    if (arguments.folder / PROGRAM).exists():
        return 0
    try:
        unpack(arguments.folder, arguments.mirror)
    except (MulliganError, OSError) as error:
        advice = "" if arguments.mirror else "; to do without apt, add --mirror https://deb.debian.org/debian"
        say(f"cannot unpack CRIU ({error}); whole checkpoints need CRIU 4.2 or newer and its pycriu{advice}")
        return 0 if arguments.optional else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
