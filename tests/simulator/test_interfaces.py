"""The vendor's C interfaces, called as a proxy calls them."""

import re
from pathlib import Path

import pytest

SCENARIOS = [
    (script, name)
    for script in ("device.py", "nccl.py")
    for name in re.findall(r"def scenario_(\w+)", (Path(__file__).parent / "jobs" / script).read_text())
]


@pytest.mark.parametrize(("script", "name"), SCENARIOS)
def test_scenario(run_job, script, name):
    run_job(script, f"scenario_{name}")
