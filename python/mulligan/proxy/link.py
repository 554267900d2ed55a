"""The proxy's end of its socket to the agent."""

import contextlib
import os
import queue
import socket
import threading
from collections.abc import Callable

from mulligan._native import lib
from mulligan.protocol import messages, wire
from mulligan.proxy.vendor import state

_MOST_FILES = 16


class Link:
    """A thread of its own does the reading, because the device thread may be stuck inside a vendor call."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._sending = threading.Lock()
        self.inbox: queue.SimpleQueue[object] = queue.SimpleQueue()

    def read(self) -> object:
        try:
            return wire.receive(self._socket)
        except (OSError, EOFError):
            os._exit(0)  # the agent has gone, and with it any use for this process

    def read_start(self) -> messages.Start:
        files: list[int] = []
        with contextlib.suppress(ConnectionError):
            files = socket.recv_fds(self._socket, 1, _MOST_FILES)[1]
        start = self.read()
        assert isinstance(start, messages.Start)
        return start.with_files(files)

    def send(self, *several: object, epoch: int = 0) -> None:
        data = b"".join([wire.frame(message, epoch or state.epoch) for message in several])
        try:
            with self._sending:
                self._socket.sendall(data)
        except OSError:
            os._exit(0)

    def post(self, message: object) -> None:
        """Gives the loop a message, from any thread."""
        self.inbox.put(message)
        lib.mg_interrupt(state.channel)

    def listen(self, on_freeze: Callable[[messages.Abort | messages.Keep], None]) -> None:
        def forward() -> None:
            while True:
                message = self.read()
                if isinstance(message, messages.Abort | messages.Keep):
                    on_freeze(message)
                if isinstance(message, messages.ReleaseStream):
                    lib.mg_release_checks()
                elif not isinstance(message, messages.Keep):
                    self.post(message)

        threading.Thread(target=forward, name="link", daemon=True).start()
