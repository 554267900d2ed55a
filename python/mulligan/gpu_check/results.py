"""A run's results: a folder, and an archive of it that is valid at every moment."""

import contextlib
import dataclasses
import json
import os
import platform
import shutil
import subprocess
import sys
import zipfile
from collections import Counter
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from mulligan.errors import MulliganError
from mulligan.gpu_check import figures
from mulligan.gpu_check.harness import Harness
from mulligan.host.memory import available_memory, format_size

PASSED, FAILED, SKIPPED, NOT_RUN = "passed", "FAILED", "skipped", "NOT RUN"
OPEN = (FAILED, NOT_RUN)
_TABLE, _REPORT = "table.txt", "report.json"
_SETTINGS = ("CUDA", "CUBLAS", "CUDNN", "NCCL_", "PYTORCH_", "TORCH", "MULLIGAN_", "LD_")
_PACKAGES = ("mulligan", "torch", "triton", "nvidia", "cuda", "numpy")
_ASKING_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class CheckResult:
    name: str
    result: str
    seconds: float
    detail: str


def _output_of(*command: str | Path) -> str:
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.STDOUT, timeout=_ASKING_SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        return f"{error}\n"


def _versions() -> str:
    packages = {f"{each.name} {each.version}" for each in metadata.distributions()}
    lines = [
        " ".join(sys.argv),
        f"Python {platform.python_version()} on {platform.platform()}",
        f"{len(os.sched_getaffinity(0))} cores, {format_size(available_memory())} of memory available",
        f"commit {_output_of('git', '-C', Path(__file__).parent, 'describe', '--always', '--dirty').strip()}",
        *sorted(package for package in packages if package.startswith(_PACKAGES)),
        *sorted(f"{name}={value}" for name, value in os.environ.items() if name.startswith(_SETTINGS)),
        _output_of("nvidia-smi", "--query"),
    ]
    return "\n".join(lines)


def still_open(where: Path) -> set[str]:
    """The checks that failed or were not run. `where` is an archive, or a folder that holds results."""
    try:
        if where.is_dir():
            reports = [*where.glob(_REPORT), *where.glob(f"*/{_REPORT}")]
            report = max(reports, key=os.path.getmtime, default=where / _REPORT).read_bytes()
        else:
            with zipfile.ZipFile(where) as archive:
                report = archive.read(_REPORT)
        return {check["name"] for check in json.loads(report)["checks"] if check["result"] in OPEN}
    except (OSError, zipfile.BadZipFile, ValueError, KeyError, TypeError) as error:
        raise MulliganError(f"--failed finds no results of an earlier run in {where}: {error}") from None


class Results:
    def __init__(self, harness: Harness, archive: Path, names: Sequence[str]) -> None:
        self._harness, self._folder, self._archive = harness, harness.results, archive
        self.outcomes = {name: CheckResult(name, NOT_RUN, 0, "the run ended before it") for name in names}
        if archive.is_relative_to(self._folder):
            raise MulliganError(f"--archive must lie outside {self._folder}, which it holds")
        self._evidence = harness.scratch / "evidence.zip"
        """What no longer changes, so that each file is compressed once."""
        (self._folder / "versions.txt").write_text(_versions())
        try:
            self.save()
        except OSError as error:
            raise MulliganError(f"cannot write {archive}: {error.strerror}") from None

    def note(self, outcome: CheckResult) -> None:
        self.outcomes[outcome.name] = outcome
        self.save()

    def save(self) -> None:
        report = {"simulated": self._harness.simulated, "figures": self._harness.figures}
        checks = [dataclasses.asdict(outcome) for outcome in self.outcomes.values()]
        changing = {_TABLE: self.text() + "\n", _REPORT: json.dumps(report | {"checks": checks}, indent=1)}
        with zipfile.ZipFile(self._evidence, "a", zipfile.ZIP_DEFLATED) as evidence:
            known = {*evidence.namelist(), *changing}
            for path in sorted(self._folder.rglob("*")):
                if path.is_file() and (name := str(path.relative_to(self._folder))) not in known:
                    evidence.write(path, name)
        aside = self._archive.with_name(f".{self._archive.name}")
        try:
            shutil.copyfile(self._evidence, aside)
            with zipfile.ZipFile(aside, "a", zipfile.ZIP_DEFLATED) as archive:
                for name, text in changing.items():
                    (self._folder / name).write_text(text)
                    archive.writestr(name, text)
            aside.replace(self._archive)
        finally:
            with contextlib.suppress(OSError):
                aside.unlink()

    def text(self) -> str:
        outcomes = self.outcomes.values()
        rows = [("check", "result", "seconds", "detail")]
        rows += [(each.name, each.result, f"{each.seconds:.1f}", each.detail) for each in outcomes]
        width = max(len(row[0]) for row in rows)
        table = "\n".join(f"{name:{width}}  {result:7}  {took:>7}  {why}" for name, result, took, why in rows)
        counts = Counter(outcome.result for outcome in outcomes)
        summary = (
            f"{', '.join(f'{count} {result.lower()}' for result, count in counts.items())},"
            f" on {'the simulator' if self._harness.simulated else 'hardware'},"
            f" in {sum(outcome.seconds for outcome in outcomes):.0f} s. Results are in {self._archive}"
        )
        return "\n\n".join(filter(None, (table, figures.table(self._harness.figures), summary)))
