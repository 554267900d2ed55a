"""Unpacks this system's Slurm packages, and the libraries that it lacks, into a folder for the tests.

Nothing is installed, so no daemon starts.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

_PACKAGES = "slurmctld", "slurmd", "slurm-client", "slurm-wlm-basic-plugins"
_APT_SECONDS = 300


def unpack(folder: Path) -> None:
    """The folder appears complete or not at all."""
    with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=folder.parent) as name:
        work = Path(name).resolve()
        for package in _download(work):
            subprocess.run(["dpkg-deb", "--extract", package, work / "root"], check=True)
        for program in work.glob("root/usr/sbin/*-wlm"):  # as update-alternatives would
            program.with_name(program.name.removesuffix("-wlm")).symlink_to(program.name)
        (work / "root").rename(folder)


def _download(work: Path) -> list[Path]:
    for part in ("lists/partial", "archives/partial"):
        (work / part).mkdir(parents=True)
    hooks = "Pre-Invoke", "Post-Invoke", "Post-Invoke-Success"
    (work / "apt.conf").write_text("".join(f"#clear APT::Update::{hook};\n" for hook in hooks))
    apt = ["apt-get", "-qq", "-c", f"{work}/apt.conf", "-oDebug::NoLocking=true"]
    apt += [f"-oDir::State::lists={work}/lists", f"-oDir::Cache={work}"]
    # A source that fails need not be the one that has Slurm.
    subprocess.run([*apt, "update"], capture_output=True, timeout=_APT_SECONDS, check=False)
    fetch = [*apt, "install", "-y", "--download-only", "--reinstall", "--no-install-recommends", *_PACKAGES]
    result = subprocess.run(fetch, capture_output=True, text=True, timeout=_APT_SECONDS, check=False)
    if result.returncode:
        raise subprocess.SubprocessError(" ".join(result.stderr.split()))
    return sorted(work.glob("archives/*.deb"))


if __name__ == "__main__":
    try:
        unpack(Path(sys.argv[1]))
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"cannot unpack Slurm ({error}); the tests that need it will be skipped")
