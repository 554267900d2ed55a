"""Tells when a trainer has ended, and how, although the agent is seldom its parent."""

import asyncio
import contextlib
import fcntl
import os
import select
import signal
import struct
from collections.abc import Callable
from pathlib import Path

# PIDFD_GET_INFO, and its `struct pidfd_info` with all but the mask and the exit status skipped.
_GET_INFO, _INFO_EXIT, _INFO = 0xC040FF0B, 8, struct.Struct("Q52xi")
_EXIT_STATUS_FIELD = 49  # of /proc/PID/stat, counted from the state


class Lifeline:
    """A pipe whose only writer is the trainer. Unlike a socket, CRIU can hand it a new one."""

    def __init__(self) -> None:
        self.ours, self.theirs = os.pipe()
        self._loop = asyncio.get_running_loop()
        self._pid, self._pidfd = 0, -1
        self._on_end: Callable[[int | None], None] | None = None

    def watch(self, pid: int, on_end: Callable[[int | None], None]) -> None:
        """Once the trainer has its end. `on_end` gets the wait status, if that can be had."""
        os.close(self.theirs)
        self.theirs, self._pid, self._on_end = -1, pid, on_end
        with contextlib.suppress(OSError):
            self._pidfd = os.pidfd_open(pid)
        self._loop.add_reader(self.ours, self.check)

    def check(self) -> None:
        poller = select.poll()
        poller.register(self.ours, select.POLLIN)
        if self._on_end and poller.poll(0) and not os.read(self.ours, 4096):
            self._loop.remove_reader(self.ours)
            on_end, self._on_end = self._on_end, None
            on_end(self._wait_status())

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

    def _wait_status(self) -> int | None:
        """From /proc until its parent has reaped it. After that, only Linux 6.15 and later can tell."""
        with contextlib.suppress(OSError, IndexError):
            stat = Path(f"/proc/{self._pid}/stat").read_bytes()
            return int(stat.rpartition(b")")[2].split()[_EXIT_STATUS_FIELD])
        with contextlib.suppress(OSError, ValueError):
            mask, status = _INFO.unpack(fcntl.ioctl(self._pidfd, _GET_INFO, _INFO.pack(_INFO_EXIT, 0)))
            return int(status) if mask & _INFO_EXIT else None
        return None
