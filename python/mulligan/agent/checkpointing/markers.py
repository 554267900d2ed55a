"""Finds the file by which a script marks that it is about to do something risky, and puts it back.

A launcher's restart would find that marker, but a rewind takes it away, and so the crash returns. Only one
small file counts, which the script has finished writing, in a step in which the job has changed nothing else.
It reappears as that step begins. So the script never meets a file that a crash has cut short, never meets
one early, and never skips work on the marker's word that the rewind has undone.
"""

import asyncio
import contextlib
import os
import re
import stat
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mulligan.agent.trainer import LiveFields, LocalTrainer
from mulligan.criu.tree import own_pid
from mulligan.host.tasks import Tasks
from mulligan.undo.recorder import Change, is_ignored, normal
from mulligan.undo.undo_log import UndoLog

_LARGEST_BYTES = 4096
# Python's own names for temporary files. PyTorch makes some as a loader's worker dies, and may leave one.
_TEMPORARY = re.compile(r".*/tmp[a-z0-9_]{8}")
_POLL_SECONDS, _GATE_SECONDS = 0.02, 600.0


class Marker(NamedTuple):
    path: Path
    data: bytes
    mode: int


class StepChanges:
    """What the job does to files from the start of a step on."""

    def __init__(self) -> None:
        self._path: str | None = None
        self._is_closed = self._has_more = False
        self._later: set[str] = set()
        """What it has made after the first file. That does not count if it is gone again."""

    def see(self, request: Sequence[str]) -> None:
        """Before the change is made."""
        change, path = Change(request[0]), normal(request[1])
        if change in (Change.LOOK, Change.LIST, Change.PROGRAM) or is_ignored(path):
            return
        if change is Change.CLOSE:
            self._is_closed |= path == self._path
        elif self._path is None and not os.path.lexists(path):
            self._path = path
        elif path == self._path and change is Change.RENAME and not os.path.lexists(request[2]):
            self._path = normal(request[2])
        elif change not in (Change.RENAME, Change.LINK) and (
            path in self._later or not os.path.lexists(path)
        ):
            self._later.add(path)
        elif path != self._path or change is not Change.STATUS:
            self._has_more = True

    def marker(self) -> Marker | None:
        has_left_more = any(
            os.path.lexists(each) and not _TEMPORARY.fullmatch(each) for each in [*self._later]
        )
        if self._path and self._is_closed and not (self._has_more or has_left_more):
            with contextlib.suppress(OSError):
                status = (path := Path(self._path)).lstat()
                if stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST_BYTES:
                    return Marker(path, path.read_bytes(), stat.S_IMODE(status.st_mode))
        return None


class Markers:
    def __init__(self, trainers: Mapping[int, LocalTrainer], undo_log: UndoLog) -> None:
        self._trainers, self._undo_log, self._tasks = trainers, undo_log, Tasks()
        self._changes: StepChanges | None = None
        self._found: Marker | None = None

    def find(self) -> str:
        """When a trainer has crashed. Returns the marker's path, if there is one."""
        self._found = self._found or (self._changes.marker() if self._changes else None)
        return str(self._found.path) if self._found else ""

    def expect(self, step: int, puts_back: bool) -> None:
        """Before restored trainers run. One crashed when it had logged `step` steps, unless that is 0."""
        marker, self._found = self._found if puts_back else None, None
        self._changes = self._undo_log.observer = None
        self._tasks.cancel()
        if step:
            for trainer in self._trainers.values():
                shared = trainer.shared
                shared.crash_step, shared.crash_pid, shared.is_held = step, own_pid(trainer.pid), True
            if self._arrivals(step):
                self._release(marker)
            else:
                self._tasks.start(self._await_step(step, marker))

    def _arrivals(self, step: int) -> list[LiveFields]:
        return [each.shared for each in self._trainers.values() if each.shared.iterations_logged >= step]

    async def _await_step(self, step: int, marker: Marker | None) -> None:
        while not self._arrivals(step):
            await asyncio.sleep(_POLL_SECONDS)
        # A host may be ahead of other ranks, which are in that step too once its GPU has passed the gate.
        deadline = time.monotonic() + _GATE_SECONDS
        while marker and all(each.step < each.steps_logged for each in self._arrivals(step)):
            await asyncio.sleep(_POLL_SECONDS)
            marker = marker if time.monotonic() < deadline else None
        self._release(marker)

    def _release(self, marker: Marker | None) -> None:
        if marker:
            self._undo_log.prepare([Change.CREATE.value, str(marker.path)])
            with contextlib.suppress(OSError), open(marker.path, "xb") as file:  # or else the crash returns
                os.fchmod(file.fileno(), marker.mode)
                file.write(marker.data)
        self._changes = StepChanges()
        self._undo_log.observer = self._changes.see
        for trainer in self._trainers.values():
            trainer.shared.is_held = False
