"""Records when the job runs programs or loads libraries whose file changes the shim cannot follow."""

import contextlib
import math
import os
import select
import threading
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from mulligan.criu import tree
from mulligan.host import linux, processes
from mulligan.undo import binaries
from mulligan.undo.records import Loaded, Record, Running

_FOLLOWING = "/libmulligan_shim.so", "/libmulligan_files.so"
_SURVEY_SHARE = 0.005
"""Of one CPU's time."""


class Unfollowed:
    def __init__(self, write: Callable[[Record], None], lock: threading.RLock) -> None:
        """`write` is called with the lock held, and so is each method."""
        self._write, self._lock = write, lock
        self._running: dict[object, Collection[str]] = {}
        self._watched: set[int] = set()
        self._loaded: set[str] = set()
        self._next_survey = 0.0

    def begin_interval(self) -> None:
        self._running.pop(None, None)
        self._loaded.clear()
        self._set(None, ())

    def on_start(self, program: str, reply: int | None) -> None:
        """It has started once nobody reads `reply`. With no reply, it counts until the next checkpoint."""
        if reply is None:
            self._set(None, {program, *self._running.get(None, ())})
        else:
            self._set(key := object(), [program])
            threading.Thread(target=self._await_start, args=(key, os.dup(reply)), daemon=True).start()

    def survey_soon(self) -> None:
        """Called when the job changes files, since it may have loaded a library to do so."""
        if time.monotonic() >= self._next_survey:
            self._next_survey = math.inf
            threading.Thread(target=self.survey, daemon=True).start()

    def survey(self) -> None:
        """Finds what the job runs and has loaded already. It takes the lock itself."""
        start = time.thread_time()
        pids = [each.pid for each in processes.descendants()]
        unfollowed = _unfollowed_among(pids)
        libraries, folders = set(), set()
        for pid in pids:
            code = processes.mapped_files(pid, only_code=True)
            has_shim = any(path.endswith(_FOLLOWING) for path in code)
            with contextlib.suppress(OSError):
                if has_shim or pid in unfollowed:
                    folders.add(os.readlink(f"/proc/{pid}/cwd"))
                if has_shim:
                    libraries |= code - {os.readlink(f"/proc/{pid}/exe")}
        with self._lock:
            if found := self._claim(key := object(), unfollowed):
                threading.Thread(target=self._await_end, args=(key, found), daemon=True).start()
            if not (libraries | folders) <= self._loaded:
                self._write(Loaded(sorted(libraries - self._loaded), sorted(folders - self._loaded)))
            self._loaded |= libraries | folders
            self._next_survey = time.monotonic() + (time.thread_time() - start) / _SURVEY_SHARE

    def _set(self, key: object, programs: Collection[str]) -> None:
        self._running[key] = programs
        if not programs:
            del self._running[key]
        self._write(Running(sorted({program for each in self._running.values() for program in each})))

    def _claim(self, key: object, unfollowed: Mapping[int, str]) -> set[int]:
        """The programs that no other thread is waiting for."""
        found = {pid: program for pid, program in unfollowed.items() if pid not in self._watched}
        self._watched |= found.keys()
        if found or key in self._running:
            self._set(key, set(found.values()))
        return set(found)

    def _await_start(self, key: object, reply: int) -> None:
        linux.poll(reply, select.POLLERR)
        os.close(reply)
        self._await_end(key, set())

    def _await_end(self, key: object, pids: set[int]) -> None:
        """Waits until these programs and their descendants have ended."""
        while True:
            with tree.handles(pids) as pidfds:
                for pidfd in pidfds.values():
                    linux.poll(pidfd, select.POLLIN)
            # A scan can miss a process whose parent exits while it runs, so it takes two to be sure.
            left = _unfollowed_among({each.pid for _ in range(2) for each in processes.descendants()})
            with self._lock:
                self._watched -= pids
                if not (pids := self._claim(key, left)):
                    return


def _unfollowed_among(pids: Collection[int]) -> dict[int, str]:
    return {pid: program for pid in pids if (program := _unfollowed(pid))}


def _unfollowed(pid: int) -> str | None:
    link = f"/proc/{pid}/exe"
    with contextlib.suppress(OSError):
        try:
            program = os.readlink(link)
        except PermissionError:  # it is set-user-ID
            return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
        if binaries.is_unfollowed_program(program if os.path.exists(program) else link):
            return program
    return None
