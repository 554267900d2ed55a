import errno
import os

import pytest

from mulligan.errors import MulliganError
from mulligan.job import journal


def events(path):
    return [entry["event"] for entry in journal.read(path)]


def test_torn_line_is_skipped_and_not_continued(tmp_path):
    path = tmp_path / "journal"
    journal.Journal(path).close()
    with open(path, "a") as file:
        file.write('{"event": "recov')
    assert events(path) == ["started"]
    continued = journal.Journal(path)
    continued.write("finished")
    continued.close()
    assert events(path) == ["started", "finished"]


def test_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "journal").write_text('{"event": "started", "time": 0, "format": 2}\n')
    with pytest.raises(MulliganError, match="format 2"):
        journal.read(tmp_path / "journal")


def test_full_disk_delays_entries_and_warns_once(tmp_path, monkeypatch, capfd):
    writer = journal.Journal(tmp_path / "journal")
    limit = (tmp_path / "journal").stat().st_size + 5
    write = os.write

    def write_within_limit(descriptor, data):
        if descriptor == 2:
            return write(descriptor, data)
        room = limit - os.fstat(descriptor).st_size
        if room == 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[:room])

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write_within_limit)
        writer.write("one")
        writer.write("two")
    assert events(tmp_path / "journal") == ["started"]
    writer.close()
    assert events(tmp_path / "journal") == ["started", "one", "two"]
    assert capfd.readouterr().err.count("No space left") == 1
