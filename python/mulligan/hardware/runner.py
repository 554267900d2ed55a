"""Takes checks in turn, each within its deadline and all within one, and makes the table."""

import contextlib
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from mulligan.errors import MulliganError
from mulligan.hardware.bench import Bench, Failed

PASSED, FAILED, SKIPPED, NOT_RUN = "passed", "FAILED", "skipped", "NOT RUN"
_RESERVED = 0.2  # of each later check's deadline, so that a row of hangs cannot starve them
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
    run: Callable[[Bench], str]
    """Returns what it saw, in one line."""


@dataclass(frozen=True)
class Outcome:
    name: str
    result: str
    seconds: float
    detail: str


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


def _attempt(check: Check, bench: Bench, seconds: float) -> tuple[str, str]:
    try:
        with _deadline(seconds):
            detail = check.run(bench)
            bench.release()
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


def _clean_up(name: str, result: str, bench: Bench, slowness: float) -> None:
    try:
        with _deadline(_CLEAN_UP_SECONDS * slowness):
            if result == FAILED:
                bench.keep_evidence(bench.results / name)
            bench.tidy()
    except (_Overdue, Failed, MulliganError, OSError):
        bench.stop()


def run(checks: Sequence[Check], bench: Bench, seconds: float, slowness: float = 1) -> list[Outcome]:
    """`slowness` stretches every deadline."""
    outcomes, end = [], time.monotonic() + seconds * slowness
    for index, check in enumerate(checks):
        start = time.monotonic()
        own, later = check.seconds * slowness, sum(each.seconds for each in checks[index + 1 :]) * slowness
        allowed = min(own, max(end - start - _RESERVED * later, _RESERVED * own), end - start)
        result, detail = NOT_RUN, "the time was used up"
        if allowed >= min(own, _LEAST_SECONDS):
            result, detail = _attempt(check, bench, allowed)
            _clean_up(check.name, result, bench, slowness)
        outcomes.append(Outcome(check.name, result, time.monotonic() - start, " ".join(detail.split())))
        print(f"[{index + 1}/{len(checks)}] {check.name}: {result}", file=sys.stderr, flush=True)
        # After each, so that a machine that goes down leaves what was learnt so far.
        (bench.results / "table.txt").write_text(table(outcomes))
    return outcomes


def table(outcomes: Sequence[Outcome]) -> str:
    rows = [("check", "result", "seconds", "detail")]
    rows += [(each.name, each.result, f"{each.seconds:.1f}", each.detail) for each in outcomes]
    width = max(len(row[0]) for row in rows)
    return "".join(
        f"{name:{width}}  {result:7}  {took:>7}  {detail}\n" for name, result, took, detail in rows
    )
