"""Detects that a trainer has ended, and how, although the agent is seldom its parent."""

import asyncio
import contextlib
import os
import select
import signal
from collections.abc import Callable

from mulligan.host import linux, processes


class ExitWatcher:
    """A pipe whose only writer is the trainer. CRIU can replace a pipe at a restore, but not a socket."""

    def __init__(self) -> None:
        self.ours, self.theirs = os.pipe()
        self._loop = asyncio.get_running_loop()
        self._pid, self._pidfd = 0, -1
        self._on_end: Callable[[int | None], None] | None = None

    def watch(self, pid: int, on_end: Callable[[int | None], None]) -> None:
        """Call it once the trainer has the write end. `on_end` gets the wait status, if that is known."""
        os.close(self.theirs)
        self.theirs, self._pid, self._on_end = -1, pid, on_end
        with contextlib.suppress(OSError):
            self._pidfd = linux.pidfd_open(pid)
        self._loop.add_reader(self.ours, self.check)

    def check(self) -> None:
        if self._on_end and linux.poll(self.ours, select.POLLIN, 0) and not os.read(self.ours, 4096):
            self._loop.remove_reader(self.ours)
            on_end, self._on_end = self._on_end, None
            on_end(processes.wait_status(self._pid, self._pidfd))

    def kill(self) -> None:
        if self._on_end:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def close(self) -> None:
        self._on_end = None
        self._loop.remove_reader(self.ours)
        for descriptor in (self.ours, self.theirs, self._pidfd):
            if descriptor >= 0:
                os.close(descriptor)
