import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.cluster import GPT, ROOT, TIMEOUT
from tests.harness.shell import Shell


class Reader(Shell):
    """Someone who types what the docs say. test_coverage.py looks for calls of `types` and `starts`."""

    def __init__(self, folder):
        super().__init__(folder)
        self.environment |= {
            "HOME": str(folder),
            "PATH": f"{Path(sys.executable).parent}:{self.environment['PATH']}",
            # Or torchrun takes a fixed port, on every address.
            "PET_STANDALONE": "1",
            "PET_LOCAL_ADDR": "127.0.0.1",
        }

    def starts(self, line, **streams):
        # The `exit` keeps bash as the command's parent, by which completion knows the shell.
        return self.start(f"{line}; exit", program=("bash", "-c"), **streams)

    def types(self, line, status=0, timeout=TIMEOUT):
        process = self.starts(line, stderr=subprocess.STDOUT)
        output = process.communicate(timeout=timeout)[0]
        assert process.returncode == status, f"{line}\n{output}"
        return output


@pytest.fixture
def new_reader(tmp_path):
    reader = Reader(tmp_path)
    yield reader
    reader.end_leftovers()


@pytest.fixture
def reader(new_reader):
    """Has the examples, and a `train.py`."""
    (new_reader.folder / "examples").symlink_to(ROOT / "examples")
    (new_reader.folder / "train.py").symlink_to(GPT)
    (new_reader.folder / ".venv").symlink_to(sys.prefix)
    return new_reader
