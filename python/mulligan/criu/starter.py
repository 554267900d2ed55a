"""The program that starts CRIU in the right process group and namespaces.

A process with threads cannot do these things between fork and exec. This runs under `python -I -S`, so it
imports only the standard library. Each mode's arguments are followed by CRIU's command line.

    join GROUP               become CRIU, in that process group
    enter PID                run CRIU in the PID and mount namespaces of that process
    contain GROUP CRIU ROOT  run CRIU as pid CRIU of a new PID namespace, and exit as its pid ROOT does
"""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

_CLONE_NEWNS = 0x20000
_CLONE_NEWPID = 0x20000000
_MS_NOSUID_NODEV_NOEXEC = 0xE
_MS_REC_SLAVE = 0x4000 | 0x80000
_PR_SET_PDEATHSIG = 1
# What a terminal, a shell or a scheduler sends to a job's process group.
_GROUP_SIGNALS = {
    signal.Signals[f"SIG{name}"]
    for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "TSTP", "CONT", "WINCH")
}


def _call(function: str, *arguments: int | bytes | None) -> None:
    words = (ctypes.c_ulong(word) if isinstance(word, int) else word for word in arguments)
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*words) != 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def mount_privately(kind: str, folder: str) -> None:
    """Move to a mount namespace that follows the present one, and mount a file system there."""
    _call("unshare", _CLONE_NEWNS)
    _call("mount", None, b"/", None, _MS_REC_SLAVE, None)
    _call("mount", kind.encode(), os.fsencode(folder), kind.encode(), _MS_NOSUID_NODEV_NOEXEC, None)


def _become(command: list[str]) -> NoReturn:
    # CRIU must survive a Ctrl-C, or it would leave half-restored processes. The dump has their handlers.
    for number in _GROUP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.execv(command[0], command)


def _supervise(pass_on: Callable[[int], None], first: int, last: int) -> NoReturn:
    """Reap children. Exit as `first` does if that fails, and otherwise as `last` does, but after both."""
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # Others wait for the end of the pipes among these.
    codes: dict[int, int] = {}
    while True:
        number = signal.sigwait({*_GROUP_SIGNALS, signal.SIGCHLD})
        if number != signal.SIGCHLD:
            with contextlib.suppress(ProcessLookupError):
                pass_on(number)
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            if child[0] in (first, last):
                code = os.waitstatus_to_exitcode(child[1])
                codes.setdefault(child[0], code if code >= 0 else 128 - code)
            if codes.get(first) or codes.keys() == {first, last}:
                os._exit(codes[first] or codes[last])


def _enter(pid: int, command: list[str]) -> NoReturn:
    for namespace in [os.open(f"/proc/{pid}/ns/{name}", os.O_RDONLY) for name in ("pid", "mnt")]:
        _call("setns", namespace, 0)
    if criu := os.fork():
        _supervise(lambda _: None, criu, criu)
    _become(command)


def _contain(criu: int, root: int, command: list[str]) -> NoReturn:
    """CRIU cannot dump a process whose session began outside its namespace.

    So the tree gets a session of its own, and this process stands in for it in the job's process group.
    """
    _call("unshare", _CLONE_NEWPID)
    if init := os.fork():
        _supervise(lambda number: os.kill(init, number), init, init)
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    os.setsid()
    mount_privately("proc", "/proc")
    with open("/proc/sys/kernel/ns_last_pid", "w") as file:
        file.write(str(criu - 1))
    if os.fork():
        _supervise(lambda number: os.killpg(criu, number), criu, root)
    os.setpgid(0, 0)
    _become(command)


def main(mode: str, number: str, *rest: str) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, {*_GROUP_SIGNALS, signal.SIGCHLD})
    if mode == "enter":
        _enter(int(number), list(rest))
    os.setpgid(0, int(number))
    if mode == "contain":
        _contain(int(rest[0]), int(rest[1]), list(rest[2:]))
    _become(list(rest))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(f"Error (starter): cannot start CRIU: {error.strerror}")  # as CRIU words its own errors
