"""The program that stands in the job for one that the agent runs outside the job's user namespace.

It hands over its descriptors, passes on signals, and ends as the other does. This runs under `python -I -S`,
so it imports only the standard library. Its arguments are the job folder, the program, and the program's own.
"""

import contextlib
import marshal
import os
import signal
import socket
import struct
import sys
from typing import NoReturn

SOCKET = "outside.sock"
RUN = b"x"
NUMBER = struct.Struct("i")
MOST_DESCRIPTORS = 250
_PASSED_ON = {signal.Signals[f"SIG{name}"] for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM")}
_SI_KERNEL = 0x80


def _inherited() -> list[int]:
    numbers = []
    for fd in sorted(map(int, os.listdir("/proc/self/fd"))):
        with contextlib.suppress(OSError):
            numbers += [fd] * os.get_inheritable(fd)
    return numbers[:MOST_DESCRIPTORS]


def _send(agent: socket.socket, program: str, words: list[str]) -> None:
    with open("/proc/self/environ", "rb") as file:  # as it was before Python changed it
        environment = dict(entry.split(b"=", 1) for entry in file.read().split(b"\0") if b"=" in entry)
    ignored = [int(number) for number in _PASSED_ON if signal.getsignal(number) == signal.SIG_IGN]
    numbers, arguments = _inherited(), list(map(os.fsencode, words))
    request = marshal.dumps((os.fsencode(program), arguments, environment, numbers, os.umask(0), ignored))
    socket.send_fds(agent, [RUN + NUMBER.pack(len(request))], [os.open(".", os.O_PATH), *numbers])
    agent.sendall(request)
    for fd in set(numbers) - {2}:  # so that the other end of a pipe sees it when the program closes it
        os.close(fd)


def _await_end(agent: socket.socket) -> int | None:
    """Returns the exit code, which is negative for a signal."""
    agent.setblocking(False)
    while True:
        with contextlib.suppress(BlockingIOError):
            return NUMBER.unpack(answer)[0] if (answer := agent.recv(NUMBER.size)) else None
        received = signal.sigtimedwait(_PASSED_ON, 0.01)
        if received and received.si_code != _SI_KERNEL:  # A terminal signals the program too.
            with contextlib.suppress(ConnectionError):  # Sent to the group, it may have ended the program.
                agent.send(bytes([received.si_signo]))


def main(folder: str, program: str, *words: str) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    code = None
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as agent:
        agent.connect(f"/proc/self/fd/{os.open(folder, os.O_PATH)}/{SOCKET}")
        _send(agent, program, list(words))
        code = _await_end(agent)
    if code is None:
        print(f"mulligan: {program} ran outside the job, and has not been restored with it", file=sys.stderr)
        sys.exit(255)
    if code < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        signal.raise_signal(-code)
    sys.exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
