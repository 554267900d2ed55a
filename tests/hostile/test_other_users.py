"""Another user of the machine can read nothing of a job's and put nothing into it."""

import contextlib
import os
import stat
from pathlib import Path

import pytest

from mulligan import job_folder
from mulligan.checkpoints.manifest import Manifest
from mulligan.checkpoints.store import Store, write_manifest
from mulligan.errors import MulliganError
from mulligan.user.agent import user_store
from tests.harness.cluster import TIMEOUT
from tests.harness.tiers import variations
from tests.hostile.stranger import STRANGER, as_stranger, is_heard, reachable

_LISTENING = "00010000"  # in /proc/net/unix
pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


def holdings(pids):
    """Every way to a process's memory and files, and what it has open."""
    ways, targets = [], set()
    for process in (Path(f"/proc/{pid}") for pid in pids):
        ways += [process / "mem", process / "environ"]
        for link in (*(process / "fd").iterdir(), *(process / "map_files").iterdir()):
            with contextlib.suppress(FileNotFoundError):
                if (target := os.readlink(link)).startswith(("/memfd:", "/dev/shm/", "socket:", "pipe:")):
                    ways.append(link)
                    targets.add(target)
    return ways, targets


def listeners(table, targets, is_listening, inode):
    rows = map(str.split, Path("/proc/net", table).read_text().splitlines()[1:])
    return [row for row in rows if is_listening(row) and f"socket:[{row[inode]}]" in targets]


@pytest.mark.parametrize("place", ["shared", *variations("job/checkpoints")])
def test_a_running_job_and_its_checkpoint_are_out_of_reach(job, place):
    (shared := job.folder / "shared").mkdir()
    shared.chmod(0o1777)
    job.begin(*["--checkpoint-dir", shared] * (place == "shared"))
    job.client.checkpoint()
    folders = job.job_dir, job.folder / "mulligan", job.folder / place
    files = [path for folder in folders for path in (folder, *folder.rglob("*")) if path != shared]
    assert {path.name for path in files} >= {"agent.sock", "coordinator.sock", "journal.jsonl", "index.json"}
    ways, targets = holdings(job.processes())
    assert any(target.startswith("/memfd:mulligan-channel") for target in targets)
    named = [target for target in targets if target.startswith("/dev/shm/")]
    assert as_stranger(reachable, [shared, *files, *ways, *named]) == [str(shared)]

    # Ports and abstract sockets have no permissions.
    assert not any(listeners(table, targets, lambda row: row[3] == "0A", 9) for table in ("tcp", "tcp6"))
    names = [row[-1] for row in listeners("unix", targets, lambda row: row[3] == _LISTENING, 6)]
    assert any(name.endswith("agent.sock") for name in names)
    for name in names:
        assert not name.startswith("@") or not as_stranger(is_heard, "\0" + name[1:], "", TIMEOUT), name

    job.job_dir.chmod(0o755)
    agent, question = str(job.job_dir / "agent.sock"), "nvml\0nvmlDeviceGetMemoryInfo 0 00\0\0"
    assert is_heard(agent, question, TIMEOUT) and not as_stranger(is_heard, agent, question, TIMEOUT)
    assert not as_stranger(is_heard, agent, "stop\0a stranger says so\0\0", TIMEOUT)
    job.finish()


def give_away(folder):
    for path in (folder, *folder.rglob("*")):
        os.lchown(path, STRANGER, STRANGER)
    return folder


def test_another_users_checkpoint_is_neither_chosen_nor_counted(tmp_path):
    store, paths = Store(tmp_path), []
    for step in (1, 2):
        with store.writing() as folder:
            write_manifest(folder, Manifest("job", step, 0.0, "test", {}, (), {}, {}, ()))
            paths.append(store.commit(folder))
    give_away(paths[1])
    store.expire("job", 1, ())
    choice = store.choose()
    assert choice.checkpoint.path == paths[0] and "belongs to another user" in choice.passed_over[paths[1]]
    give_away(paths[0])
    with pytest.raises(MulliganError, match="belongs to another user"):
        store.choose()


def test_user_mode_takes_no_command_or_state_from_another_users_checkpoint(tmp_path):
    def write(job, step):
        store = user_store.UserStore(tmp_path, job)
        return store.finish(store.begin(), step, {}, [], {})[0]

    own, store = write("ab", 1), user_store.UserStore(tmp_path, "ab")
    give_away(write("ab", 2))
    os.utime(give_away(write("cd", 3)), (2**31, 2**31))
    store.expire(kept=1)
    assert user_store.newest_job(tmp_path) == "ab" and store.choose().path == own


def test_files_left_in_an_open_folder_do_not_become_the_jobs(tmp_path):
    tmp_path.chmod(0o1777)
    for name in ("mulligan.lock", "journal.jsonl"):
        (tmp_path / name).touch()
        give_away(tmp_path / name)
    folder = job_folder.claim(tmp_path)
    assert not folder.journal.exists() and stat.S_IMODE(folder.path.stat().st_mode) == 0o700
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o1777


def test_a_link_in_place_of_the_checkpoints_lock_is_not_followed(tmp_path):
    (tmp_path / ".mulligan-lock").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(OSError, match="symbolic links"), Store(tmp_path).writing():
        pass
    assert not (tmp_path / "elsewhere").exists()
