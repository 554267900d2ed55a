"""The job's history: one JSON object a line, each with "event" and "time", only ever appended to."""

import contextlib
import functools
import json
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Any

from mulligan.errors import MulliganError, say

FORMAT = 1
_END_OF_TIME = 1e11  # any later, and it may have no date
Entry = dict[str, Any]

_MOST_REPORTS = 256


class Journal:
    """Writes a journal, from any thread, and serves it to followers from memory.

    A new journal opens with `started`, which carries the format and the given fields. An existing one is
    continued.
    """

    def __init__(self, path: Path, **started: object) -> None:
        self._path = path
        self._file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)

        # Guarded by _lock.
        self._lock = threading.Lock()
        self._entries = read(path)
        self._waiting: list[Callable[[], object]] = []
        self._warned = False
        self._closed = False
        size = os.fstat(self._file).st_size
        torn = size > 0 and os.pread(self._file, 1, size - 1) != b"\n"
        self._unwritten = b"\n" if torn else b""

        if not self._entries:
            self.write("started", format=FORMAT, **started)

    def write(self, event: str, **fields: object) -> None:
        """Append an entry. If the disk is full it is kept, and written with the next one that fits."""
        line = json.dumps({"event": event, "time": time.time(), **fields}, default=str)
        with self._lock:
            if self._closed:
                return
            self._entries.append(json.loads(line))
            self._unwritten += line.encode() + b"\n"
            self._flush()
            self._wake()

    def finish(self, exit_code: int, reason: str | None, summary: Mapping[str, Any]) -> None:
        """`reason` is why Mulligan stopped the job, if it did."""
        if reason:
            self.write("stopped", reason=reason)
        self.write("finished", **{"steps": None, "ranks": [], **summary, "exit_code": exit_code})
        self.close()

    def close(self) -> None:
        """End every follower. Later entries are dropped, so that `finished` stays the last."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._flush()
                os.close(self._file)
                self._wake()

    def entries(self) -> list[Entry]:
        with self._lock:
            return list(self._entries)

    async def follow(self) -> AsyncIterator[Entry]:
        """Every entry from the first, as it is written, until the journal closes."""
        import asyncio  # not at the top, where every command would wait for it

        loop, sent = asyncio.get_running_loop(), 0
        while True:
            changed = asyncio.Event()
            with self._lock:
                fresh, closed = self._entries[sent:], self._closed
                self._waiting.append(functools.partial(loop.call_soon_threadsafe, changed.set))
            sent += len(fresh)
            for entry in fresh:
                yield entry
            if closed:
                return
            await changed.wait()

    def _flush(self) -> None:
        try:
            while self._unwritten:
                self._unwritten = self._unwritten[os.write(self._file, self._unwritten) :]
        except OSError as error:
            if not self._warned:
                self._warned = True
                say(f"cannot write {self._path} ({error.strerror}); the job goes on")

    def _wake(self) -> None:
        while self._waiting:
            with contextlib.suppress(RuntimeError):  # The follower's loop has closed.
                self._waiting.pop()()


def read(path: Path) -> list[Entry]:
    """The entries on disk, without lines that are damaged or that a crash or a full disk left unfinished."""
    entries = []
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError, RecursionError):
            if _is_entry(entry := json.loads(line)):
                entries.append(entry)
    version = entries[0].get("format", FORMAT) if entries else FORMAT
    if not isinstance(version, int) or version > FORMAT:
        raise MulliganError(
            f"{path} is in journal format {version}, and this Mulligan reads up to {FORMAT}; upgrade it"
        )
    return entries


def _is_entry(entry: object) -> bool:
    match entry:
        case {"event": str(event), "time": int() | float() as when}:
            return event.isprintable() and 0 <= when < _END_OF_TIME
    return False


def is_resumable(entry: Entry) -> bool:
    """Whether it tells of a checkpoint from which the job can go on."""
    return entry["event"] == "checkpoint" and not entry.get("device_only")


def last_run(entries: list[Entry]) -> list[Entry]:
    """A resumed job continues its journal. These are the entries since it was last started or resumed."""
    return entries[max((at for at, entry in enumerate(entries) if entry["event"] == "resuming"), default=0) :]


class CompatibilityReports:
    """Reports, once each, the things in a job that Mulligan does not know or does not support."""

    def __init__(self, note: Callable[..., None]) -> None:
        """`note` writes an event into the journal."""
        self._note = note
        self._made: set[tuple[str, str]] = set()

    def add(self, problem: str, name: str, detail: str) -> None:
        if (name, detail) not in self._made and len(self._made) < _MOST_REPORTS:
            self._made.add((name, detail))
            say(detail)
            self._note("compatibility", problem=problem, name=name, detail=detail)
