"""Mulligan is upgraded in place under jobs that run, and under jobs that are suspended."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import _cffi_backend
import prometheus_client
import pytest

from mulligan.job import build_store, journal
from tests.harness.cluster import TIMEOUT, script_path, wait_for
from tests.harness.shell import Shell

BACKEND = Path(_cffi_backend.__file__)
USES_THE_SHIM = "from mulligan.hooks import shim; print('child', bool(shim.lib.mulligan_report))"
NOT_FOR_OLD_JOBS = (
    "mulligan/proxy/main.py",
    "mulligan/agent/node.py",
    "mulligan/hooks/shim.py",
    "mulligan/hooks/site/sitecustomize.py",
    "mulligan/criu/starter.py",
    "mulligan_sim/hook.py",
)


def install(site):
    for package in ("mulligan", "mulligan_sim"):
        shutil.copytree(build_store.root() / package, site / package)
    shutil.copy(BACKEND, site)


def upgrade(site, broken=NOT_FOR_OLD_JOBS):
    """To a release with another shim and another cffi, whose code fails if an old job meets it."""
    shutil.rmtree(site, ignore_errors=True)
    install(site)
    for name in (build_store.SHIM, BACKEND.name):
        with open(site / name, "ab") as file:
            file.write(b"newer")
    for name in broken:
        (site / name).write_text(f"raise SystemExit('{name} of the new release')")


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    shell.environment |= {"PYTHONPATH": str(tmp_path / "site"), "MULLIGAN_BUILDS": str(tmp_path / "builds")}
    yield shell
    assert not shell.end_leftovers()


def test_a_job_recovers_rewinds_and_suspends_without_its_installation_and_a_later_one_resumes_it(shell):
    folder, site = shell.folder, shell.folder / "site"

    def await_(condition, what):
        wait_for(lambda: condition() or job.poll() is not None, what)
        assert job.poll() is None, job.stderr.read()

    def events(name):
        return [each for each in journal.read(folder / "job/journal.jsonl") if each["event"] == name]

    def sources():
        return [each["source"] for each in events("recovered")]

    install(site)
    command = sys.executable, script_path("trains_twice"), sys.executable, "-c", USES_THE_SHIM
    job = shell.start("run", "--sim-gpus", 1, "--job-dir", "job", "--allow-inject", "--", *command)
    await_((folder / "waiting").exists, "the second run")
    shutil.rmtree(site)
    assert shell.call("inject", "kill").returncode == 0
    await_(sources, "the recovery")
    upgrade(site)
    assert shell.call("checkpoint").returncode == 0
    assert shell.call("inject", "trainer").returncode == 0
    await_(lambda: "disk" in sources(), "the rewind")
    assert shell.call("suspend").returncode == 0
    before, said = job.communicate(timeout=TIMEOUT)
    assert job.returncode == 75, said

    shutil.rmtree(folder / "builds")  # as on another machine
    upgrade(site)
    (site / "prometheus_client-99.0.dist-info").mkdir()
    (site / "prometheus_client.py").write_text("raise ImportError('that name is gone')")
    refused = shell.call("resume")
    assert refused.returncode == 1 and "that name is gone" in refused.stderr, refused.stderr
    *_, target, needed = shlex.split(re.search("`(.* -m pip install .*)`", refused.stderr)[1])
    assert needed == f"prometheus_client=={build_store.installed()['prometheus_client']}"
    shutil.copytree(prometheus_client.__path__[0], Path(target, "prometheus_client"))  # as that would

    (folder / "go").touch()
    resumed = shell.call("resume")
    assert resumed.returncode == 0 and "the build of Mulligan that started it" in resumed.stderr, (
        resumed.stderr
    )
    *lines, last = (before + resumed.stdout).splitlines()
    assert len(lines) == 10 and lines[:5] == lines[5:] and last == "child True", lines
    assert not events("compatibility"), "the step hooks were loaded"
