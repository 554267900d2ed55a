"""Tells the operator of a bad GPU: in the journal, and through the command of `--on-bad-gpu`."""

import asyncio
import os
import subprocess
from collections.abc import Callable, Sequence

from mulligan.errors import say
from mulligan.host.tasks import Tasks

_MOST_SECONDS = 60.0
_ENDING_SECONDS = 10.0  # half of what a job has for shutting down


class BadGpuHook:
    def __init__(self, command: str | None, uuids: Sequence[str], note: Callable[..., None]) -> None:
        self._command, self._uuids, self._note = command, uuids, note
        self._reported: set[tuple[int, int | None, bool]] = set()
        self._running = Tasks()

    def report(self, gpu: int, xid: int | None, reason: str, retired: bool) -> None:
        """Once for each Xid of a GPU, and once when it is retired. The job does not wait for the command."""
        if (gpu, xid, retired) in self._reported:
            return
        self._reported.add((gpu, xid, retired))
        self._note("bad_gpu", gpu=gpu, gpu_uuid=self._uuids[gpu], xid=xid, reason=reason, retired=retired)
        if self._command:
            facts = {
                "MULLIGAN_GPU": str(gpu),
                "MULLIGAN_GPU_UUID": self._uuids[gpu],
                "MULLIGAN_XID": "" if xid is None else str(xid),
                "MULLIGAN_REASON": reason,
                "MULLIGAN_RETIRED": str(int(retired)),
            }
            self._running.start(asyncio.to_thread(_run, self._command, os.environ | facts))

    async def close(self) -> None:
        """Waits for the command, since a bad GPU may be why the job is ending."""
        if self._running:
            _, unfinished = await asyncio.wait(self._running, timeout=_ENDING_SECONDS)
            if unfinished:
                say("the command of --on-bad-gpu was still running, and ends with the job")


def _run(command: str, environment: dict[str, str]) -> None:
    try:
        status = subprocess.call(  # standard output is the job's
            command, shell=True, env=environment, stdin=subprocess.DEVNULL, stdout=2, timeout=_MOST_SECONDS
        )
    except subprocess.TimeoutExpired:
        say(f"the command of --on-bad-gpu was killed after {_MOST_SECONDS:g} seconds")
    except OSError as error:
        say(f"cannot run the command of --on-bad-gpu: {error.strerror}")
    else:
        if status:
            say(f"the command of --on-bad-gpu failed with status {status}")
