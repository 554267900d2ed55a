"""System calls that `os` lacks in a Python that was built for an old Linux, as conda's is."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1
_SYS_PIDFD_OPEN = 434  # on every architecture


def _descriptor(result: int) -> int:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result


def memfd_create(name: str) -> int:
    return _descriptor(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    return _descriptor(_libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))
