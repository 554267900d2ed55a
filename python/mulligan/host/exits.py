"""How a process ended, for one who is not its parent."""

import contextlib
import fcntl
import struct
from pathlib import Path

# PIDFD_GET_INFO, and its `struct pidfd_info` with all but the mask and the exit status skipped.
_GET_INFO, _INFO_EXIT, _INFO = 0xC040FF0B, 8, struct.Struct("Q52xi")
_EXIT_STATUS_FIELD = 49  # of /proc/PID/stat, counted from the state


def wait_status(pid: int, pidfd: int) -> int | None:
    """From /proc until its parent has reaped it. After that, only Linux 6.15 and later can tell."""
    with contextlib.suppress(OSError, IndexError):
        stat = Path(f"/proc/{pid}/stat").read_bytes()
        return int(stat.rpartition(b")")[2].split()[_EXIT_STATUS_FIELD])
    with contextlib.suppress(OSError, ValueError):
        mask, status = _INFO.unpack(fcntl.ioctl(pidfd, _GET_INFO, _INFO.pack(_INFO_EXIT, 0)))
        return int(status) if mask & _INFO_EXIT else None
    return None
