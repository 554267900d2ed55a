"""The oldest PyTorch that Mulligan supports, fetched beside the one that is installed."""

import subprocess
import sys

import pytest

from tests.harness.symbols import check_every_symbol

OLDEST = "torch==2.11.0"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("older")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, OLDEST]
    subprocess.run(install, check=True)
    return folder


def test_every_symbol_is_forwarded_answered_or_refused_with_a_reason(site):
    served, refused = check_every_symbol(site / "torch")
    assert served > 500 and refused > 100
