import os
import tempfile
from pathlib import Path

import pytest

from mulligan import job_folder
from mulligan.criu.aside import Aside
from mulligan.errors import MulliganError


@pytest.fixture(autouse=True)
def private_index(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))


def test_folder_is_refused_while_live_and_keeps_its_journal_when_reused(node):
    job = node.start_job()
    assert "in use by a running job" in node.call("run", "--job-dir", node.job_dir, "true").stderr
    job.communicate()
    first = (node.job_dir / "journal.jsonl").read_text()
    assert node.call("run", "--job-dir", node.job_dir, "false").returncode == 1
    assert (node.job_dir / "journal.1.jsonl").read_text() == first
    assert node.entries()["finished"]["exit_code"] == 1


def test_users_own_folder_is_left_as_it_was(node):
    (node.job_dir / "simulator").mkdir(parents=True)
    node.job_dir.chmod(0o755)
    files = [node.job_dir / name for name in ("journal.jsonl", "coordinator.sock", "simulator/notes")]
    for file in files:
        file.write_text("mine")
    assert node.call("run", "--job-dir", node.job_dir, "true").returncode == 0
    assert [file.read_text() for file in files] == ["mine"] * 3
    assert node.job_dir.stat().st_mode & 0o777 == 0o755
    found = job_folder.find(node.job_dir)
    assert found.path.stat().st_mode & 0o777 == 0o700 and "finished" in found.journal.read_text()


def test_live_job_is_preferred_to_a_later_finished_one(node):
    job = node.start_job()
    node.call("run", "true")
    assert job_folder.find().path == node.job_dir
    job.communicate()
    assert job_folder.find().path.parent == node.folder / "mulligan"


def test_another_users_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(MulliganError, match="belongs to another user"):
        job_folder.claim(tmp_path)


def test_index_must_not_be_a_link(tmp_path):
    (tmp_path / "mulligan").symlink_to(tmp_path)
    with pytest.raises(MulliganError, match="not a folder that belongs to you"):
        job_folder.claim(None)


def test_pruning_spares_live_jobs_and_folders_that_the_user_chose(tmp_path):
    live = job_folder.claim(None)
    chosen = tmp_path / "chosen"
    chosen.mkdir()
    (chosen / "journal.jsonl").touch()
    old = [tmp_path / "mulligan" / f"job-{number:020}" for number in range(job_folder.FINISHED_JOBS_KEPT + 3)]
    old[0].symlink_to(chosen)
    for folder in old[1:]:
        folder.mkdir()
    (old[2] / "rewound").mkdir()  # what a rewind moved aside may be the only copy
    live.begin()
    assert sorted((tmp_path / "mulligan").iterdir()) == [*old[2:], live.path]
    assert (chosen / "journal.jsonl").exists()


def test_what_a_rewind_moves_aside_outlasts_the_runtime_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(state := tmp_path_factory.mktemp("state")))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory:
        for given in (None, Path(in_memory)):
            (tmp_path / "notes").write_text("theirs")
            aside = Aside(job_folder.claim(given).rewound)
            aside.move(tmp_path / "notes")
            (kept,) = aside.changed.values()
            assert kept.is_relative_to(state) and kept.read_text() == "theirs"
            assert kept.parents[1].stat().st_mode & 0o077 == 0
