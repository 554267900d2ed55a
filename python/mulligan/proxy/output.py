"""The proxy's standard output, to which both kernels and NCCL print."""

import contextlib
import os
import re
import threading

_NCCL_LINE = re.compile(rb"\bNCCL (WARN|INFO|TRACE|CALL|version)\b")
_FLUSH_SECONDS = 1.0


class Output:
    def __init__(self) -> None:
        self._real = os.dup(1)
        self._filter: threading.Thread | None = None

    def mute_kernels(self) -> None:
        """For a replay: what they print has been printed once, so only NCCL's lines get through."""
        self.restore()
        reading, writing = os.pipe()
        os.dup2(writing, 1)
        os.close(writing)
        self._filter = threading.Thread(target=self._forward, args=[reading], name="output", daemon=True)
        self._filter.start()

    def restore(self) -> None:
        """Returns once NCCL's lines so far are out."""
        if self._filter:
            os.dup2(self._real, 1)
            self._filter.join(_FLUSH_SECONDS)
            self._filter = None

    def flush(self) -> None:
        if self._filter:
            self.mute_kernels()

    def _forward(self, reading: int) -> None:
        with open(reading, "rb") as pipe:
            for line in filter(_NCCL_LINE.search, pipe):
                with contextlib.suppress(OSError):  # NCCL ignores a closed output too
                    os.write(self._real, line)
