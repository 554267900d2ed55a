"""Which changes to files in a crashed step leave a marker."""

import pytest

from mulligan.agent.checkpointing.markers import StepChanges
from mulligan.undo.recorder import Change


@pytest.mark.parametrize(
    ("later", "is_removed", "counts"),
    [("result", False, False), ("result", True, True), ("tmp3mdxplcm", False, True)],
)
def test_only_a_temporary_file_may_follow_the_marker(tmp_path, later, is_removed, counts):
    changes = StepChanges()
    for path in (tmp_path / "marker", tmp_path / later):
        changes.see([Change.TRUNCATE.value, str(path)])
        path.touch()
        changes.see([Change.CLOSE.value, str(path)])
    if is_removed:
        changes.see([Change.REMOVE.value, str(path)])
        path.unlink()
    marker = changes.marker()
    assert (marker and marker.path) == (tmp_path / "marker" if counts else None)
