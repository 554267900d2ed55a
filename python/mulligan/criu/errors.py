"""Turns CRIU's log and OS errors into one-line messages."""

import contextlib
import re
from collections.abc import Iterator

from mulligan.errors import CriuError


class PidTaken(CriuError):
    """Something took one of the dump's pids while CRIU was restoring it."""


_ERROR = re.compile(r"Error \([^)]*\): (.*)")
# CRIU logs these as errors and then carries on.
_HARMLESS = re.compile(r"RLIMIT_NOFILE for self|stats-(dump|restore)|kerndat|[Uu]ffd|\btun\b")
_PID_TAKEN = re.compile(
    r"Can't fork for \d+: File exists|Unable to create a thread: -17|do not match expected"
)
_PLAINLY = {
    r"No space left on device": "the disk is full",
    r"Disk quota exceeded": "the disk quota is used up",
    r"Can't dump file (\d+) of that type \[\d+\] \((.*)\)": r"CRIU cannot save descriptor \1 (\2)",
    r"In-flight connection": "a TCP connection was waiting to be accepted",
    r"Can't bind inet socket.*already in use": "a port that the job listens on is in use",
    r"session leader of \d+\(\d+\) is outside": "the session began outside this container; use setsid",
}


def explain(log: str, otherwise: str) -> CriuError:
    """The first error is the cause. Later ones may name the process."""
    errors = [error for error in _ERROR.findall(log) if not _HARMLESS.search(error.partition("/")[0])]
    if not errors:
        return CriuError(otherwise)
    cause = errors[0].strip()
    if _PID_TAKEN.search(cause):
        return PidTaken(cause)
    for pattern, plain in _PLAINLY.items():
        if match := re.search(pattern, cause):
            cause = match.expand(plain)
            break
    if process := re.search(r"\(pid: (\d+)\)", "\n".join(errors)):
        cause += f" (process {process[1]})"
    return CriuError(cause)


@contextlib.contextmanager
def os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = _PLAINLY.get(error.strerror or "", error.strerror or str(error))
        raise CriuError(f"{error.filename}: {cause}" if error.filename else cause) from error
