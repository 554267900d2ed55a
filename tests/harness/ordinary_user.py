"""Runs a command as a user with no privileges: a uid that has no account, or whoever runs the tests.

As a program it is started by root, with the test's folder and then the command.
"""

import contextlib
import ctypes
import os
import stat
import sys
from pathlib import Path

IS_ROOT = os.geteuid() == 0
UID, GID = (54300, 54301) if IS_ROOT else (os.geteuid(), os.getegid())
OTHER_GROUP = 54302
"""The user is in this group too, if root runs the tests."""
_CLONE_NEWNS, _MS_BIND, _MS_REC, _MS_SLAVE = 0x20000, 0x1000, 0x4000, 0x80000


def prefix(folder):
    """The words to put before a command. It keeps their pid, and the folder becomes its user's home."""
    return [sys.executable, "-I", __file__, str(folder)] if IS_ROOT else []


def give(*paths):
    """For what a test makes once the command runs. What was in the folder before is given at the start."""
    for path in paths:
        os.lchown(path, UID, GID)


def _call(function, *arguments):
    words = (ctypes.c_ulong(word) if isinstance(word, int) else word for word in arguments)
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*words):
        raise OSError(ctypes.get_errno(), f"{function}{arguments}: {os.strerror(ctypes.get_errno())}")


def _expose(paths):
    """In a mount namespace of our own, a closed folder above any of these holds only the way to them."""
    _call("unshare", _CLONE_NEWNS)
    _call("mount", None, b"/", None, _MS_REC | _MS_SLAVE, None)
    hidden = {}
    for path in sorted({path.resolve() for path in paths}):
        closed = [folder for folder in path.parents if not folder.stat().st_mode & stat.S_IXOTH]
        if closed and not any(map(path.is_relative_to, hidden)):
            hidden[path] = closed[-1], os.open(path, os.O_PATH)
    for folder in {folder for folder, _ in hidden.values()}:
        _call("mount", b"tmpfs", bytes(folder), b"tmpfs", 0, b"mode=755")
    for path, (_, fd) in hidden.items():
        path.mkdir(parents=True)
        _call("mount", f"/proc/self/fd/{fd}".encode(), bytes(path), None, _MS_BIND | _MS_REC, None)


def main(folder, *command):
    folder = Path(folder)
    below = (Path(top, name) for top, folders, files in os.walk(folder) for name in (*folders, *files))
    for path in (folder, *below):
        with contextlib.suppress(FileNotFoundError):  # a job may be running
            if path.lstat().st_uid == 0 and not _has_capabilities(path):  # which a change of owner clears
                give(path)
    for fd in range(3):
        if stat.S_ISFIFO(os.fstat(fd).st_mode):
            os.fchown(fd, UID, GID)  # or /dev/stdout could not be opened
    os.umask(0o022)
    _expose([Path(sys.base_prefix), Path(sys.prefix), Path(__file__).parents[2], folder])
    os.chdir(folder)
    os.environ.update(HOME=str(folder), XDG_STATE_HOME=str(folder / "state"))
    os.environ.update(USER="mulligan-test", LOGNAME="mulligan-test")
    os.setgroups([GID, OTHER_GROUP])
    os.setgid(GID)
    os.setuid(UID)
    os.execvp(command[0], command)


def _has_capabilities(path):
    return path.is_file() and "security.capability" in os.listxattr(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
