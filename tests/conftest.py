import os
import tempfile
from collections import Counter

import pytest

# PyTorch sends some operators to Triton, which takes seconds to compile each. test_gpu_paths.py lets it.
os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
# Where a rewind keeps the files of a job that was given no folder.
os.environ["XDG_STATE_HOME"] = os.path.join(tempfile.gettempdir(), f"mulligan-test-state-{os.geteuid()}")

pytest.register_assert_rewrite("tests.harness.cluster", "tests.harness.verdicts", "tests.soak.campaigns")

# Workers take whole files in this order, so that neither is left with a long one at the end.
_LONGEST_FIRST = (
    "end_to_end",
    "cluster",
    "recovery",
    "checkpoints",
    "user",
    "slurm",
    "soak",
    "shim",
    "simulator",
)


def pytest_collection_modifyitems(items):
    def place(item):
        folder = item.path.parent.name
        return _LONGEST_FIRST.index(folder) if folder in _LONGEST_FIRST else len(_LONGEST_FIRST)

    items.sort(key=place)


def pytest_terminal_summary(terminalreporter):
    sources = Counter()
    for report in terminalreporter.getreports("passed"):
        sources.update(dict(report.user_properties).get("sources", ()))
    if sources:
        counts = ", ".join(f"{count} from {source}" for source, count in sources.most_common())
        terminalreporter.write_line(f"recoveries of generated loops: {counts}")
