"""Runs the checks in order, each with its own deadline and all within a total, and makes the table."""

import contextlib
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from mulligan.errors import MulliganError
from mulligan.gpu_check.harness import Failed, Harness
from mulligan.gpu_check.results import FAILED, NOT_RUN, PASSED, SKIPPED, CheckResult, Results

_RESERVED = 0.1  # of each later check's deadline, so that a row of hangs cannot starve them
_LEAST_SHARE = 0.4  # of its own, which a check gets as long as any time is left
_CLEAN_UP_SECONDS = 10.0
_LEAST_SECONDS = 1.0


class Skipped(Exception):
    """This machine lacks what the check needs."""


class _Overdue(BaseException):
    """Not an Exception, so that nothing on the way swallows it."""


@dataclass(frozen=True)
class Check:
    name: str
    seconds: float
    run: Callable[[Harness], str]
    """Returns what it saw, in one line."""


@contextlib.contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _Overdue

    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _attempt(check: Check, harness: Harness, seconds: float) -> tuple[str, str]:
    try:
        with _deadline(seconds):
            detail = check.run(harness)
            harness.release()
        return PASSED, detail
    except Skipped as reason:
        return SKIPPED, str(reason)
    except _Overdue:
        return FAILED, f"it did not finish in {seconds:.0f} s"
    except (Failed, MulliganError) as error:
        return FAILED, str(error)
    except Exception as error:
        traceback.print_exc()
        return FAILED, f"the check itself broke: {error!r}"


def _clean_up(name: str, harness: Harness, slowness: float, goes_on: bool = True) -> None:
    try:
        with _deadline(_CLEAN_UP_SECONDS * slowness):
            harness.keep_evidence(harness.results / name)
            if goes_on:
                harness.tidy()
    except (_Overdue, Failed, MulliganError, OSError):
        harness.stop()


def run(
    checks: Sequence[Check], harness: Harness, results: Results, seconds: float, slowness: float = 1
) -> None:
    """`slowness` stretches every deadline. Saves the results after each check, in case it is killed."""
    end = time.monotonic() + seconds * slowness
    for index, check in enumerate(checks):
        start = time.monotonic()
        own, later = check.seconds * slowness, sum(each.seconds for each in checks[index + 1 :]) * slowness
        allowed = min(own, max(end - start - _RESERVED * later, _LEAST_SHARE * own), end - start)
        result, detail = NOT_RUN, "the time was used up"
        if allowed >= min(own, _LEAST_SECONDS):
            results.note(CheckResult(check.name, NOT_RUN, 0, "the run was cut off during this check"))
            try:
                result, detail = _attempt(check, harness, allowed)
            except KeyboardInterrupt:
                _clean_up(check.name, harness, slowness, goes_on=False)
                results.save()
                raise
            _clean_up(check.name, harness, slowness)
        outcome = CheckResult(check.name, result, time.monotonic() - start, " ".join(detail.split()))
        results.note(outcome)
        print(
            f"[{index + 1}/{len(checks)}] {check.name}: {result}: {outcome.detail}",
            file=sys.stderr,
            flush=True,
        )
