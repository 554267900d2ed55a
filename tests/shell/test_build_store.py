"""The copies of Mulligan that jobs run from."""

import os
import subprocess
import sys

import pytest

from mulligan.errors import MulliganError
from mulligan.job import build_store

PUT = "import sys, pathlib, mulligan.job.build_store as s; s.put({'a/b': b'c'}, pathlib.Path(sys.argv[1]))"


def test_a_copy_goes_when_no_job_has_used_it_for_long(tmp_path):
    store = tmp_path / "builds"
    running, ended, recent, new = (store / (digit * 32) for digit in "0123")
    build_store.put({"a/b": b"c"}, running)
    for folder in (ended, recent):
        subprocess.run([sys.executable, "-c", PUT, folder], check=True)
    (store / "the user's").mkdir()
    for folder in (running, ended):
        os.utime(folder / ".lock", (0, 0))
    build_store.put({"a/b": b"d"}, new)
    assert set(store.iterdir()) == {running, recent, new, store / "the user's"}


def test_a_copy_is_mended_and_its_sound_files_stay_as_jobs_have_them_mapped(tmp_path):
    folder, files = tmp_path / "builds" / ("0" * 32), {name: name.encode() for name in "abc"}
    build_store.put(files, folder)
    sound = (folder / "a").stat()
    (folder / "b").unlink()
    (folder / "c").write_bytes(b"x")
    build_store.put(files, folder)
    assert {name: (folder / name).read_bytes() for name in files} == files
    assert os.path.samestat(sound, (folder / "a").stat())


def test_a_folder_that_will_not_do_is_passed_over_and_the_last_is_named(tmp_path, monkeypatch):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o777)
    (tmp_path / "link").symlink_to(tmp_path)
    (tmp_path / "file").touch()
    stores = [str(tmp_path / name) for name in ("shared", "link", "file/builds", "a b", "own")]
    monkeypatch.setattr(build_store, "_stores", lambda: stores)
    assert build_store._put_anywhere({"a": b""}).parent == tmp_path / "own" and not any(shared.iterdir())
    stores.pop()
    with pytest.raises(MulliganError, match=r"only you can write to.*a space.*set MULLIGAN_BUILDS"):
        build_store._put_anywhere({"a": b""})


def test_jobs_share_one_copy_and_do_not_write_it_again(node):
    def run():
        job = node.call("run", "--", "true", env={"MULLIGAN_BUILDS": str(node.folder / "builds")})
        assert job.returncode == 0, job.stderr
        (copy,) = (node.folder / "builds").iterdir()
        return (copy / build_store.SHIM).stat().st_ino

    assert run() == run()


def test_a_copy_accepts_the_dependencies_that_it_was_built_with(tmp_path):
    """A resume asks this after any dependency has been upgraded."""
    folder = tmp_path / "builds" / ("0" * 32)
    build_store.put(build_store.own_files(), folder)
    trial = subprocess.run([sys.executable, folder, "--try-dependencies"], capture_output=True, text=True)
    assert trial.returncode == 0 and "--checkpoint-dir" in trial.stdout, trial.stderr
