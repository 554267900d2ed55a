"""The agent's end of the socket. A process connects when it starts, and again when its script registers."""

import asyncio
import contextlib
import os
import signal
import socket
import struct
import time
from collections.abc import Callable
from pathlib import Path

from mulligan.host import linux, processes
from mulligan.protocol import wire

_CREDENTIALS = struct.Struct("3i")


class Connection(asyncio.Protocol):
    def __init__(
        self,
        on_message: Callable[["Connection", object], None],
        on_end: Callable[["Connection", int | None], None],
        everyone: set["Connection"],
    ) -> None:
        self._on_message, self._on_end, self._everyone = on_message, on_end, everyone
        self._received = bytearray()
        self._pidfd = -1
        self.pid = 0
        self.rank: int | None = None
        """Until it has registered, from its environment."""
        self.is_open = False
        self.last_heard = time.monotonic()

    def send(self, message: object) -> None:
        if self.is_open:
            self._transport.write(wire.frame(message))

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)

    def close(self) -> None:
        """No callback follows."""
        if self.is_open:
            self.is_open = False
            self._everyone.discard(self)
            self._transport.abort()
            if self._pidfd >= 0:
                os.close(self._pidfd)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport, self.is_open = transport, True
        self._everyone.add(self)
        peer = transport.get_extra_info("socket")
        self.pid = _CREDENTIALS.unpack(
            peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        )[0]
        with contextlib.suppress(OSError):
            self._pidfd = linux.pidfd_open(self.pid)
        with contextlib.suppress(OSError, ValueError):
            for entry in Path(f"/proc/{self.pid}/environ").read_bytes().split(b"\0"):
                if entry.startswith(b"RANK="):
                    self.rank = int(entry[5:])

    def data_received(self, data: bytes) -> None:
        self._received += data
        self.last_heard = time.monotonic()
        while self.is_open and (first := wire.first_frame(self._received)):
            del self._received[: first.size]
            self._on_message(self, first.message)

    def connection_lost(self, error: Exception | None) -> None:
        if self.is_open:
            status = processes.wait_status(self.pid, self._pidfd)
            self.close()
            self._on_end(self, status)
