"""What the user gets to see when something is wrong."""

import contextlib
import os
import sys
import traceback


class MulliganError(Exception):
    """One line that says what happened and what to do. It is printed without a traceback."""

    status = 1
    """What the `mulligan` program exits with."""


class UsageError(MulliganError):
    """The command line itself is wrong."""

    status = 2


class Suspended(MulliganError):
    """The job has been saved and ended, and `mulligan resume` continues it."""

    status = os.EX_TEMPFAIL


class JobEnded(MulliganError):
    """The job has no coordinator any more. Its journal is still in its folder."""


def say(message: str) -> None:
    """Tell the user something: one write to standard error, which may well be closed or full."""
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            os.write(2, f"mulligan: {message}\n".encode(errors="backslashreplace"))


def explain(error: BaseException, where: str) -> MulliganError:
    """Any other error is a bug, whose traceback is printed."""
    if isinstance(error, MulliganError):
        return error
    say("this is a bug in Mulligan:\n" + "".join(traceback.format_exception(error)).rstrip())
    return MulliganError(f"internal error in {where}: {error!r}")


class Unavailable(MulliganError):
    """CRIU cannot run here. The message gives the reason and the fix."""


class CriuError(MulliganError):
    """A dump or a restore failed. The message gives the cause."""


class Damaged(MulliganError):
    """A checkpoint is not as it was written."""


class CommandError(MulliganError):
    """The command cannot be run. `status` is what a shell would exit with."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status
