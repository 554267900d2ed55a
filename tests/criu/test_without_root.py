"""The tests of this folder again as an ordinary user, and machines on which such a user gets less."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from mulligan.criu.installation import UNPACKED
from tests.harness import ordinary_user
from tests.harness.cluster import MULLIGAN
from tests.harness.shell import Shell
from tests.harness.tiers import variation

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(not ordinary_user.IS_ROOT, reason="the other tests are an ordinary user's")


@pytest.fixture
def shell(tmp_path):
    yield Shell(tmp_path, unprivileged=True)
    shutil.rmtree(tmp_path / "criu", ignore_errors=True)  # It has capabilities.


def passes(shell, *tests):
    options = "-q", "-pno:cacheprovider", "--tb=short", f"--basetemp={shell.folder}/tests"
    result = shell.call(*options, *(HERE / test for test in tests), program=[sys.executable, "-m", "pytest"])
    assert result.returncode == 0, result.stdout + result.stderr


def level(shell, *wrapper):
    """As `doctor` and the first line of `run` give it, and whether the job runs in our user namespace."""
    doctor = shell.call("doctor", program=[*wrapper, MULLIGAN]).stdout
    run = shell.call(
        "run", "--sim-gpus=1", "--", "readlink", "/proc/self/ns/user", program=[*wrapper, MULLIGAN]
    )
    assert run.returncode == 0, run.stderr
    is_outside = run.stdout.strip() == os.readlink("/proc/self/ns/user")
    return doctor.partition(" criu ")[2], run.stderr.partition("\n")[0], is_outside


def give_capabilities(shell):
    """To the loader that runs a copy of the unpacked CRIU. Only the test's user can reach it."""
    shell.folder.chmod(0o700)
    shutil.copytree(UNPACKED, copy := shell.folder / "criu", symlinks=True, copy_function=os.symlink)
    loader = next(copy.glob("usr/lib/*-linux-gnu*/ld-linux*"))
    original = loader.resolve()
    loader.unlink()
    shutil.copy(original, loader)
    capabilities = (0x02000001, 1 << 19, 0, 1 << 40 - 32, 0)  # cap_sys_ptrace,cap_checkpoint_restore+ep
    os.setxattr(loader, "security.capability", b"".join(word.to_bytes(4, "little") for word in capabilities))
    shell.environment["MULLIGAN_CRIU"] = str(copy)


def test_in_a_user_namespace(shell):
    passes(shell, "test_contents.py", "test_processes.py")


def test_with_file_capabilities(shell):
    give_capabilities(shell)
    doctor, first_line, is_outside = level(shell)
    assert is_outside and all("whole checkpoints, with CRIU's file" in each for each in (doctor, first_line))
    passes(
        shell,
        "test_contents.py",
        "test_processes.py::test_taken_pids_give_a_namespace_that_can_be_dumped_again",
    )


@variation
@pytest.mark.parametrize("has_capabilities", [False, True])
def test_the_rest(shell, has_capabilities):
    if has_capabilities:
        give_capabilities(shell)
    passes(shell, "test_processes.py", "test_files.py", "test_descriptors.py", "test_torch.py")


def test_where_user_namespaces_are_turned_off_the_job_runs_and_hears_what_would_help(shell):
    """The limit is that of a user namespace of the test's own."""
    ids = f"--map-user={ordinary_user.UID}", f"--map-group={ordinary_user.GID}"
    script = 'echo 0 > /proc/sys/user/max_user_namespaces; exec setpriv --ambient-caps=-all "$@"'
    doctor, first_line, _ = level(shell, "unshare", *ids, "--keep-caps", "sh", "-ec", script, "sh")
    assert "device state" in doctor
    assert all("`sysctl user.max_user_namespaces=" in each for each in (doctor, first_line))
