"""Checkpoints as files: whole or passed over, kept or expired, and readable for ever."""

import itertools
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from mulligan.checkpoints import builds
from mulligan.checkpoints.export import assembly
from mulligan.checkpoints.manifest import FORMAT, Manifest
from mulligan.checkpoints.store import Checkpoint, Store, number_of, read_manifest, write_manifest
from mulligan.cli import move
from mulligan.errors import MulliganError
from mulligan.host import disks
from mulligan.job.journal import Journal
from mulligan.job_folder import JobFolder
from tests.checkpoints.formats import OWN_WEIGHTS, fixture

FORMAT_1 = fixture(1)
CHANGES = ("open", "write", "writelines", "mkdir", "link", "fsync", "rename", "unlink", "rmdir", "close")


def write(store, step, job="job", kept=2, damaged=()):
    with store.writing() as folder:
        (folder / "processes").mkdir()
        (folder / "processes/pages.img").write_bytes(b"pages" * step)
        (folder / "device.bin").write_bytes(b"weights" * step)
        write_manifest(folder, Manifest(job, step, 0.0, "test", {}, (), {}, {}, ()))
        path = store.commit(folder)
        store.expire(job, kept, list(map(number_of, damaged)))
    return path


def steps(store):
    return [read_manifest(path).step for path in store.checkpoints()]


def killed_at(call, work):
    """Whether the work got as far as this call among those that change the disk, and was killed there."""
    if (pid := os.fork()) == 0:
        calls = itertools.count()
        sys.setprofile(
            lambda _, event, called: (
                event == "c_call" and called.__name__ in CHANGES and next(calls) == call and os._exit(9)
            )
        )
        work()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 9


def test_a_kill_at_any_change_to_the_disk_leaves_the_old_checkpoint_or_the_new(tmp_path):
    chosen = []
    for call in itertools.count():
        store = Store(tmp_path / str(call))
        write(store, 1)
        if not killed_at(call, lambda store=store: write(store, 2, kept=1)):
            break
        choice = store.choose()
        chosen.append(choice.checkpoint.manifest.step)
        assert all("checkpoint-000002.unfinished was not" in text for text in choice.passed_over.values())
        write(store, 3, kept=1)
        assert [path.name[:11] for path in store.path.glob("c*")] == ["checkpoint-"] and steps(store) == [3]
    assert chosen == sorted(chosen) and chosen.count(1) > 10 and chosen.count(2) > 5


HARM = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: path.write_bytes(b""),
    "altered": lambda path: path.write_bytes(b"x" + path.read_bytes()[1:]),
    "removed": Path.unlink,
}


@pytest.mark.parametrize("harm", HARM)
@pytest.mark.parametrize("name", ["manifest.json", "SHA256SUMS", "device.bin", "processes/pages.img"])
def test_a_damaged_file_is_named_and_costs_only_its_own_checkpoint(tmp_path, name, harm):
    store = Store(tmp_path)
    older, newer = write(store, 1), write(store, 2)
    HARM[harm](newer / name)
    choice = store.choose()
    assert choice.checkpoint.path == older
    assert str(newer) in choice.passed_over[newer] and name in choice.passed_over[newer]
    write(store, 3, damaged=choice.passed_over)
    assert older.exists() and newer.exists()


def test_only_a_jobs_own_old_checkpoints_expire(tmp_path):
    store = Store(tmp_path)
    write(store, 1, job="other")
    for step in (2, 3, 4):
        write(store, step)
    assert steps(store) == [1, 3, 4] and store.choose(["other"]).checkpoint.manifest.step == 1


def test_a_later_format_is_refused_and_is_neither_damage_nor_in_another_jobs_way(tmp_path):
    store = Store(tmp_path)
    own = write(store, 1)
    with store.writing() as folder:
        write_manifest(folder, Manifest("later", 2, 0.0, "test", {}, (), {}, {}, (), format=FORMAT + 1))
        store.commit(folder)
    with pytest.raises(
        MulliganError, match=f"format {FORMAT + 1}, and this Mulligan reads up to {FORMAT}; up"
    ):
        store.choose()
    assert store.choose(["job"]).checkpoint.path == own


def test_another_torch_is_refused_with_both_versions(tmp_path):
    version = tmp_path / "version.py"
    version.write_text("__version__ = '2.11.0'\n")
    known = {str(version): disks.sha256_of(version)}
    checkpoint = Checkpoint(tmp_path, Manifest("", 0, 0.0, "", {"torch": "2.11.0"}, (), known, {}, ()))
    builds.check_torch(checkpoint)
    version.write_text("__version__ = '2.14.1'\n")
    with pytest.raises(
        MulliganError, match=r"hold torch 2\.11\.0.*another build \(2\.14\.1\).*mulligan export"
    ):
        builds.check_torch(checkpoint)


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_each_format_opens_whole_and_exports_what_its_script_saved(tmp_path, number):
    """Never write a released one again. Each is tests/scripts/paced.py on two ranks, less its processes."""
    checkpoint = Store(fixture(number)).choose().checkpoint
    path, step, notes = assembly.export([checkpoint], None, tmp_path / "exported.pt")
    exported, own = torch.load(path), torch.load(fixture(number) / OWN_WEIGHTS, map_location="cpu")
    assert (checkpoint.manifest.format, step) == (number, 4)
    is_old = "random" not in exported
    assert len(notes) == 1 + is_old and ("kept no schedulers" in notes[0]) == is_old
    torch.testing.assert_close(exported["model"], dict(own["model"]), rtol=0, atol=0)
    torch.testing.assert_close(exported["optimizer"]["state"], own["optimizer"]["state"], rtol=0, atol=0)
    assert exported["optimizer"]["param_groups"] == own["optimizer"]["param_groups"]


def test_replicated_state_is_stored_once():
    first, second = Store(FORMAT_1).choose().checkpoint.manifest.ranks
    weights = next(extent for extent in first.memory if extent.bytes == 128 * 32 * 4)
    assert weights.offset in {extent.offset for extent in second.memory}


def test_a_job_gets_its_own_checkpoint_from_a_folder_that_it_shares(tmp_path):
    shared = shutil.copytree(FORMAT_1, tmp_path / "shared")
    own = Store(shared).choose().checkpoint.manifest.job
    write(Store(shared), 9, job="another")
    folder = JobFolder(tmp_path / "job")
    folder.path.mkdir()
    Journal(folder.journal, job=own).close()
    (tmp_path / "link.pt").symlink_to("target.pt")
    move.export(tmp_path / "link.pt", None, folder.path, shared)
    assert torch.load(tmp_path / "target.pt")["step"] == 4


def test_checkpoints_from_after_the_training_neither_expire_nor_hide_its_weights(tmp_path):
    store = Store(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    for step in (5, 6):
        write(store, step, job=store.choose().checkpoint.manifest.job, kept=1)
    assert steps(store) == [4, 6] and store.choose(weights_only=True).checkpoint.manifest.step == 4
