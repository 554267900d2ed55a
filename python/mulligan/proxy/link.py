"""The proxy's end of its socket to the agent."""

import os
import queue
import socket
import threading
from collections.abc import Callable

from mulligan import messages
from mulligan._native import lib
from mulligan.proxy.vendor import state


class Link:
    """A thread of its own does the reading, because the device thread may be stuck inside a vendor call."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._reader = self._socket.makefile("rb")
        self.inbox: queue.SimpleQueue[object] = queue.SimpleQueue()

    def read(self) -> object:
        try:
            return messages.decode(
                self._reader.read(messages.body_bytes(self._reader.read(messages.HEADER_BYTES)))
            )
        except (OSError, EOFError):
            os._exit(0)  # the agent has gone, and with it any use for this process

    def send(self, message: object) -> None:
        try:
            self._socket.sendall(messages.encode((state.epoch, message)))
        except OSError:
            os._exit(0)

    def post(self, message: object) -> None:
        """To the loop, from any thread."""
        self.inbox.put(message)
        lib.mg_interrupt(state.channel)

    def listen(self, on_freeze: Callable[[], None]) -> None:
        def forward() -> None:
            while True:
                message = self.read()
                if isinstance(message, messages.Freeze):
                    on_freeze()
                self.post(message)

        threading.Thread(target=forward, name="link", daemon=True).start()
