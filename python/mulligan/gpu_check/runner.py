"""Runs the checks in order, each with its own deadline and all within a total."""

import contextlib
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Concatenate, ParamSpec

from mulligan.errors import MulliganError
from mulligan.gpu_check.harness import Failed, Harness
from mulligan.gpu_check.results import FAILED, NOT_RUN, PASSED, SKIPPED, CheckResult, Results

_TOTAL_SECONDS = 530  # with the start and the last check's clean-up, under 10 minutes
_RESERVED = 0.1  # of each later check's deadline, so that a row of hangs cannot starve them
_LEAST_SHARE = 0.4  # of its own, which a check gets as long as any time is left
_CLEAN_UP_SECONDS = 10.0
_LEAST_SECONDS = 1.0
_P = ParamSpec("_P")
_Run = Callable[Concatenate[Harness, _P], str]  # returns what it saw, in one line


class Skipped(Exception):
    """This machine lacks what the check needs."""


class _Overdue(BaseException):
    """Not an Exception, so that nothing on the way swallows it."""


class Check:
    def __init__(self, name: str, seconds: float, run: _Run[_P], *args: _P.args, **named: _P.kwargs) -> None:
        self.name, self.seconds = name, seconds
        self.run: Callable[[Harness], str] = lambda harness: run(harness, *args, **named)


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


def run(checks: Sequence[Check], harness: Harness, results: Results, slowness: float) -> None:
    """`slowness` stretches every deadline. Saves the results after each check, in case it is killed."""
    end = time.monotonic() + _TOTAL_SECONDS * slowness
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
        detail = " ".join(detail.split())
        results.note(CheckResult(check.name, result, time.monotonic() - start, detail))
        print(f"[{index + 1}/{len(checks)}] {check.name}: {result}: {detail}", file=sys.stderr, flush=True)
