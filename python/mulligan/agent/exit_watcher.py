"""Detects that a trainer has ended, and how, although the agent is seldom its parent."""

import asyncio
import contextlib
import os
import select
import signal
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from mulligan._native import ffi, lib
from mulligan.criu.tree import own_pid
from mulligan.host import linux, processes

_FIFO_BYTES = 1 << 16


class Exit(NamedTuple):
    wait_status: int | None
    """If it is known."""
    launcher_signals: frozenset[int]
    """Those that its ancestors have sent it."""
    dead_workers: dict[int, int]
    """The signals that have killed its loaders' workers, by how many steps it had logged."""


class ExitWatcher:
    """A pipe whose only writer is the trainer. CRIU can replace a pipe at a restore, but not a socket.

    The job's processes add what they know through a FIFO. See proxy/shim/exits.c.
    """

    def __init__(self) -> None:
        self.ours, self.theirs = os.pipe()
        self._loop = asyncio.get_running_loop()
        self._pid, self._pidfd, self._fifo = 0, -1, -1
        self._path: Path | None = None
        self._ancestors: set[int] = set()
        self._on_end: Callable[[Exit], None] | None = None

    def watch(self, pid: int, folder: Path, on_end: Callable[[Exit], None]) -> None:
        """Call it once the trainer has the write end. `folder` is for the FIFO."""
        os.close(self.theirs)
        self.theirs, self._pid, self._on_end = -1, pid, on_end
        with contextlib.suppress(OSError):
            self._pidfd = linux.pidfd_open(pid)
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, exist_ok=True)
            self._path = folder / f"{own_pid(pid):010}"
            self._path.unlink(missing_ok=True)
            os.mkfifo(self._path, 0o600)
            self._fifo = os.open(self._path, os.O_RDWR | os.O_NONBLOCK)
            self._ancestors = set(map(own_pid, processes.ancestors(pid)))
        self._loop.add_reader(self.ours, self.check)

    def check(self) -> None:
        if self._on_end and linux.poll(self.ours, select.POLLIN, 0) and not os.read(self.ours, 4096):
            self._loop.remove_reader(self.ours)
            on_end, self._on_end = self._on_end, None
            on_end(self._read_exit())

    def kill(self) -> None:
        if self._on_end:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def close(self) -> None:
        self._on_end = None
        self._loop.remove_reader(self.ours)
        with contextlib.suppress(OSError):
            # A program that the trainer has become by exec() may have a FIFO of that name by now.
            if self._path and os.path.samestat(os.fstat(self._fifo), self._path.stat()):
                self._path.unlink()
        for descriptor in (self.ours, self.theirs, self._pidfd, self._fifo):
            if descriptor >= 0:
                os.close(descriptor)

    def _read_exit(self) -> Exit:
        # In this order: a parent writes its note before the process goes.
        status, data = processes.wait_status(self._pid, self._pidfd), b""
        with contextlib.suppress(OSError):
            data = os.read(self._fifo, _FIFO_BYTES)
        signals, workers = set[int](), dict[int, int]()
        for note in ffi.from_buffer("mg_exit_note[]", data):
            if note.kind == lib.MG_REAPED:
                status = note.value
            elif note.kind == lib.MG_SIGNALLED and note.detail in self._ancestors:
                signals.add(note.value)
            elif note.kind == lib.MG_WORKER_DIED:
                workers.setdefault(note.detail, note.value)
        return Exit(status, frozenset(signals), workers)
