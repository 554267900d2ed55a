"""Node 0's agent keeps the coordinator's process alive. There is never more than one."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable

from mulligan.checkpoints import codec
from mulligan.errors import MulliganError, say
from mulligan.host import linux
from mulligan.job.settings import Settings
from mulligan.protocol.cluster_messages import REFUSED

_MOST_DEATHS, _DEATHS_SECONDS = 5, 60.0
_EXIT_SECONDS = 3.0
_MAIN = "import sys; sys.path[:] = sys.argv[1:]; from mulligan.coordinator.cluster.main import main; main()"


class CoordinatorSupervisor:
    def __init__(
        self, settings: Settings, secret: bytes, fail: Callable[[MulliganError], None], run: str = ""
    ) -> None:
        """`run` is as in `Hello`."""
        # Here no full disk and no stray write can change what the next coordinator believes.
        self._wal = linux.memfd_create("mulligan-wal")
        given = {"settings": codec.encode(settings), "secret": secret.hex(), "wal": self._wal}
        self._orders = json.dumps({**given, "run": run}).encode() + b"\n"
        self._fail = fail
        self._deaths: list[float] = []
        self._start()

    def review(self, silence_limit: float, heard_at: float) -> None:
        now = time.monotonic()
        if self._process.poll() == REFUSED:
            assert self._process.stdout
            self._fail(MulliganError(self._process.stdout.read().decode(errors="replace")))
            return
        if self._process.poll() is None and now - max(heard_at, self.started_at) < silence_limit:
            return
        what = "does not answer" if self._process.poll() is None else "has died"
        self._kill()
        self._deaths = [*(when for when in self._deaths if now - when < _DEATHS_SECONDS), now]
        if len(self._deaths) > _MOST_DEATHS:
            self._fail(MulliganError(f"the coordinator has failed {len(self._deaths)} times within a minute"))
        else:
            say(f"the coordinator {what}; training goes on while it is started again")
            self._start()

    async def close(self) -> None:
        """At the end of its input it dismisses the other nodes."""
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        deadline = time.monotonic() + _EXIT_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        self._kill()
        os.close(self._wal)

    def _start(self) -> None:
        # The secret goes through a pipe, which no other process can read.
        command = [sys.executable, "-I", "-c", _MAIN, *sys.path]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[self._wal]
        )
        self.started_at = time.monotonic()
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(self._orders)
            self._process.stdin.flush()

    def _kill(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError), self._process:
            pass
