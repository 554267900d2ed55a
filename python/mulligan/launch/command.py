"""The user's command, started so that it cannot tell the agent from a shell."""

import contextlib
import errno
import os
import signal
import threading
from collections.abc import Callable, Mapping, Sequence

from mulligan.launch import processes
from mulligan.launch.preflight import CommandError


class Command:
    """`on_exit` gets the exit code, on another thread. A signal before the start counts as an exit."""

    def __init__(self, group: int, ignore_hangups: bool, on_exit: Callable[[int], None]) -> None:
        self._group = group
        self._ignore_hangups = ignore_hangups
        self._on_exit = on_exit

        # Guarded by _lock.
        self._lock = threading.Lock()
        self.pid: int | None = None
        self._over = False

    def start(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        with self._lock:
            if self._over:
                return
            try:
                self.pid = self._spawn(arguments, environment)
            except OSError as error:
                # The program itself was there a moment ago.
                reason = "its interpreter is missing" if error.errno == errno.ENOENT else error.strerror
                raise CommandError(f"cannot run {arguments[0]}: {reason}", 126) from None
        threading.Thread(target=self._wait, args=(self.pid,), name="command", daemon=True).start()

    def send(self, number: int, sent_to_group: bool) -> None:
        """Pass on a signal that the front received, unless the command has had its own copy."""
        with self._lock:
            if self._over:
                return
            if self.pid is None:
                if not (number == signal.SIGHUP and self._ignore_hangups):
                    self._over = True
                    self._on_exit(128 + number)
            elif not (sent_to_group and os.getpgid(self.pid) == self._group):
                with contextlib.suppress(PermissionError):
                    os.kill(self.pid, number)

    def _spawn(self, arguments: Sequence[str], environment: Mapping[str, str]) -> int:
        defaults = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
        if self._ignore_hangups:
            defaults.remove(signal.SIGHUP)

        def spawn(*words: str) -> int:
            return os.posix_spawn(
                words[0], words, environment, setpgroup=self._group, setsigdef=defaults, setsigmask=()
            )

        try:
            return spawn(*arguments)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            with open(arguments[0], "rb") as file:
                if b"\0" in file.readline(256):
                    raise
            return spawn("/bin/sh", *arguments)  # What shells do with a script that has no #! line.

    def _wait(self, pid: int) -> None:
        # Reaped only under the lock, so that no signal goes to a pid that has been used again.
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        with self._lock:
            self._over = True
            self._on_exit(processes.exit_code(os.waitpid(pid, 0)[1]))
