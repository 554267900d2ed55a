"""The program that starts CRIU in the right process group and namespaces.

A process with threads cannot do these things between fork and exec. This runs under `python -I -S`, so it
imports only the standard library. Each mode's arguments are followed by CRIU's command line.

    join GROUP                      become CRIU, in that process group
    enter PID NAMESPACES            run CRIU in these namespaces of that process, such as `pid,mnt`
    contain GROUP CRIU ROOT CLOCKS  run CRIU as pid CRIU of a new PID namespace, and exit as its pid ROOT does

CLOCKS is empty, or the nanoseconds from which the monotonic clock and the boot clock go on, with a comma.
"""

import contextlib
import ctypes
import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from typing import NoReturn

CAP_NET_ADMIN, CAP_SYS_PTRACE, CAP_SYS_ADMIN, CAP_CHECKPOINT_RESTORE = 12, 19, 21, 40
_CAPABILITY_VERSION = 0x20080522
_CLONE_NEWTIME = 0x80
_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_CLONE_NEWPID = 0x20000000
_MS_NOSUID_NODEV_NOEXEC = 0xE
_MS_REC_SLAVE = 0x4000 | 0x80000
_PR_SET_PDEATHSIG = 1
_LINGER_SECONDS = 1.0
_PR_CAP_AMBIENT, _AMBIENT_RAISE = 47, 2
_libc = ctypes.CDLL(None, use_errno=True)
# What a terminal, a shell or a scheduler sends to a job's process group.
_GROUP_SIGNALS = {
    signal.Signals[f"SIG{name}"]
    for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "TSTP", "CONT", "WINCH")
}


def _call(function: str, *arguments: object) -> None:
    words = (ctypes.c_ulong(word) if isinstance(word, int) else word for word in arguments)
    if getattr(_libc, function)(*words) != 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def _write(path: str, text: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(text.encode())


def _capabilities() -> "tuple[ctypes.Array[ctypes.c_uint32], ctypes.Array[ctypes.c_uint32]]":
    """The header, and the effective, permitted and inheritable sets: first their low words, then the high."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    _call("capget", header, sets)
    return header, sets


def has_capability(number: int) -> bool:
    return bool(_capabilities()[1][number // 32 * 3] >> number % 32 & 1)


def unshare_user() -> None:
    """Move to a user namespace in which we are who we were. Its capabilities last until the next exec."""
    user, group = os.geteuid(), os.getegid()
    _call("unshare", _CLONE_NEWUSER)
    _write("/proc/self/setgroups", "deny")
    _write("/proc/self/uid_map", f"{user} {user} 1")
    _write("/proc/self/gid_map", f"{group} {group} 1")


def unshare_pids() -> None:
    if not has_capability(CAP_SYS_ADMIN):
        unshare_user()
    _call("unshare", _CLONE_NEWPID)


def _unshare_time(clocks: str) -> None:
    """CRIU does this only for root."""
    _call("unshare", _CLONE_NEWTIME)
    with open("/proc/self/timens_offsets") as file:
        offsets = [int(seconds) * 10**9 + int(rest) for _, seconds, rest in map(str.split, file)]
    names = time.CLOCK_MONOTONIC, time.CLOCK_BOOTTIME
    for clock, offset, wanted in zip(names, offsets, map(int, clocks.split(",")), strict=True):
        seconds, rest = divmod(offset + wanted - time.clock_gettime_ns(clock), 10**9)
        _write("/proc/self/timens_offsets", f"{clock} {seconds} {rest}")


def _hand_on_capabilities(program: str) -> str:
    """Those of a user namespace, which an exec keeps only for uid 0. Returns the program to execute."""
    header, sets = _capabilities()
    sets[2], sets[5] = sets[1], sets[4]
    _call("capset", header, sets)
    for number in filter(has_capability, (CAP_SYS_PTRACE, CAP_SYS_ADMIN, CAP_CHECKPOINT_RESTORE)):
        _call("prctl", _PR_CAP_AMBIENT, _AMBIENT_RAISE, number, 0, 0)
    with contextlib.suppress(OSError):
        # Its own would take the place of these, and turn off LD_PRELOAD. A copy has none.
        os.getxattr(program, "security.capability")
        copy = _libc.memfd_create(b"criu", 0)
        with open(program, "rb") as source, open(copy, "wb", closefd=False) as target:
            target.write(source.read())
        return f"/proc/self/fd/{copy}"
    return program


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
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # The job may have raised its own.
    is_borrowed = os.geteuid() != 0 and has_capability(CAP_SYS_ADMIN)
    os.execv(_hand_on_capabilities(command[0]) if is_borrowed else command[0], command)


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
                _linger(0 if codes[first] else _LINGER_SECONDS)
                os._exit(codes[first] or codes[last])


def _linger(seconds: float) -> None:
    """The end of a namespace's init kills what is left: a `tee` with output to write, say."""
    deadline = time.monotonic() + seconds
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0] or time.monotonic() < deadline:
            time.sleep(0.005)


def _enter(pid: int, names: str, command: list[str]) -> NoReturn:
    for namespace in [os.open(f"/proc/{pid}/ns/{name}", os.O_RDONLY) for name in names.split(",")]:
        _call("setns", namespace, 0)
    if criu := os.fork():
        _supervise(lambda _: None, criu, criu)
    _become(command)


def _contain(criu: int, root: int, clocks: str, command: list[str]) -> NoReturn:
    """CRIU cannot dump a process whose session began outside its namespace.

    So the tree gets a session of its own, and this process stands in for it in the job's process group.
    """
    unshare_pids()
    if clocks:
        _unshare_time(clocks)
    if init := os.fork():
        _supervise(lambda number: os.kill(init, number), init, init)
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    os.setsid()
    mount_privately("proc", "/proc")
    _write("/proc/sys/kernel/ns_last_pid", str(criu - 1))
    if os.fork():
        _supervise(lambda number: os.killpg(criu, number), criu, root)
    os.setpgid(0, 0)
    _become(command)


def main(mode: str, number: str, *rest: str) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, {*_GROUP_SIGNALS, signal.SIGCHLD})
    if mode == "enter":
        _enter(int(number), rest[0], list(rest[1:]))
    os.setpgid(0, int(number))
    if mode == "contain":
        _contain(int(rest[0]), int(rest[1]), rest[2], list(rest[3:]))
    _become(list(rest))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(f"Error (starter): cannot start CRIU: {error.strerror}")  # as CRIU words its own errors
