"""The coordinator's table of messages."""

import asyncio
import contextlib

import pytest

from mulligan.coordinator.coordinator import Coordinator
from mulligan.coordinator.nodes import Nodes
from mulligan.job.journal import Journal
from mulligan.job.settings import Settings
from mulligan.protocol import messages


def test_a_message_that_is_not_in_the_table_is_a_bug_and_is_named(tmp_path):
    async def hear(journal, message):
        Coordinator(Settings(tmp_path, ("true",)), journal, Nodes(), gpus=1).hear(None, 0, message)

    with (
        contextlib.closing(Journal(tmp_path / "journal")) as journal,
        pytest.raises(TypeError, match="no handler for Replay"),
    ):
        asyncio.run(hear(journal, messages.Replay()))
