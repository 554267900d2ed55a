"""The thread that listens to the agent and saves, whatever the main thread is stuck in.

It also holds back SIGTERM, which is how a launcher ends healthy ranks when it has seen another die.
"""

import contextlib
import ctypes
import os
import queue
import select
import signal
import socket
import threading
from dataclasses import dataclass

from mulligan.errors import MulliganError
from mulligan.protocol import wire
from mulligan.user import messages
from mulligan.user.trainer import files
from mulligan.user.trainer.device import Device
from mulligan.user.trainer.packing import Packed


@dataclass(frozen=True)
class ReplicatedState:
    """The replicated state between two updates. The device has finished one and been given no other."""

    step: int
    state: Packed
    checksum: str


class Watchdog:
    def __init__(self, address: str, device: Device) -> None:
        self._device = device
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(address)
        self._sending = threading.Lock()
        self._replies: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._released = threading.Event()
        self._signals, self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._holds_sigterm = self._was_terminated = False

        # Guarded by _changed.
        self._changed = threading.Condition()
        self._point: ReplicatedState | None = None
        self._is_updating = self._has_given_up = False

        os.register_at_fork(after_in_child=self._leave_to_parent)
        self._hold_sigterm()
        threading.Thread(target=self._listen, name="mulligan-watchdog", daemon=True).start()

    def send(self, message: object) -> None:
        with self._sending, contextlib.suppress(OSError):  # without its agent, the job is about to be killed
            self._socket.sendall(wire.frame(message), socket.MSG_NOSIGNAL)

    def await_load(self) -> messages.LoadState:
        while not isinstance(reply := self._replies.get(), messages.LoadState):
            pass
        return reply

    def await_reply(self) -> object:
        return messages.Release() if self._released.is_set() else self._replies.get()

    def await_release(self) -> None:
        self._released.wait()

    def set_point(self, point: ReplicatedState | None) -> None:
        with self._changed:
            self._point, self._is_updating = point, False
            self._changed.notify_all()

    def give_up(self) -> None:
        """The main thread will run no update, nor the rest of one."""
        with self._changed:
            self._has_given_up = True
            self._changed.notify_all()

    def stop_protecting(self) -> None:
        """The connection stays, since its end is how the agent learns of the process's."""
        self.set_point(None)
        self._restore_sigterm()
        if self._was_terminated:
            os.kill(os.getpid(), signal.SIGTERM)

    def _listen(self) -> None:
        poller = select.poll()
        for source in (self._socket, self._signals):
            poller.register(source, select.POLLIN)
        while True:
            if self._signals in dict(poller.poll()):
                if signal.SIGTERM in os.read(self._signals, 256) and self._is_sigterm_ours():
                    self._was_terminated = True
                    self.send(messages.Interrupted(None, "SIGTERM"))
            elif (message := self._receive()) is None:
                return
            elif isinstance(message, messages.SaveState):
                self._save(message)
            else:
                if isinstance(message, messages.Release):
                    self._released.set()
                elif isinstance(message, messages.Update):
                    with self._changed:  # here, so that a later request to save finds the old point gone
                        self._point, self._is_updating = None, True
                self._replies.put(message)
            if self._was_terminated and self._released.is_set():
                # Python lets only the main thread change a handler.
                ctypes.CDLL(None).signal(signal.SIGTERM, None)
                os.kill(os.getpid(), signal.SIGTERM)

    def _receive(self) -> object:
        with contextlib.suppress(OSError, EOFError):
            return wire.receive(self._socket)
        return None

    def _save(self, request: messages.SaveState) -> None:
        """The agent keeps the gate shut meanwhile, so no further update can begin."""
        with self._changed:
            self._changed.wait_for(lambda: self._has_given_up or not self._is_updating)
            point = self._point
        try:
            if point is None or point.step != request.step:
                raise MulliganError("it did not finish its update")
            file = files.write(
                request.path, point.state, point.checksum, self._device, lambda: self.send(messages.Saving())
            )
        except Exception as error:
            self.send(messages.SaveFailed(request.path, str(error).partition("\n")[0]))
        else:
            self.send(messages.StateSaved(file))

    def _hold_sigterm(self) -> None:
        """Unless the script has its own use for the signal, or for the descriptor."""
        if threading.current_thread() is not threading.main_thread():
            return
        if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            return
        if (theirs := signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(theirs)
            return
        signal.signal(signal.SIGTERM, self._on_sigterm)
        self._holds_sigterm = True

    def _on_sigterm(self, *_: object) -> None:
        """This runs only when the main thread gets to it. The watchdog hears at once, from the descriptor."""
        self._was_terminated |= self._is_sigterm_ours()

    def _is_sigterm_ours(self) -> bool:
        return bool(signal.getsignal(signal.SIGTERM) == self._on_sigterm)

    def _restore_sigterm(self) -> None:
        if self._holds_sigterm:
            self._holds_sigterm = False
            if self._is_sigterm_ours():
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if (theirs := signal.set_wakeup_fd(-1)) != self._wakeup:
                signal.set_wakeup_fd(theirs)

    def _leave_to_parent(self) -> None:
        self._socket.close()
        self._restore_sigterm()
