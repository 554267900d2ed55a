"""Adds up the time for which the checksums and the gate keep the job's work off the device.

It leaves out the wait for other ranks, the checks between updates, and snapshots, which report their own.
"""

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from mulligan._native import lib
from mulligan.proxy.vendor import borrow_stream, call, result, state

_timed: defaultdict[int, deque[tuple[Any, Any]]] = defaultdict(deque)
"""By device: the events on either side of work that has not been counted yet."""


def add_since(start: int) -> None:
    """The device has waited for the proxy since this reading of `time.monotonic_ns`."""
    state.channel.overhead_ns += time.monotonic_ns() - start


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    """Times what is put on the service stream meanwhile. It is counted when its events are next needed."""
    stream, timed = borrow_stream(device), _timed[device]
    if timed and not lib.mg_call_cudaEventQuery(timed[0][1]):
        start, end = timed.popleft()
        state.channel.overhead_ns += max(0, int(1e6 * result("float", "cudaEventElapsedTime", start, end)))
    else:
        start, end = (result("void *", "cudaEventCreateWithFlags", 0) for _ in range(2))
    call("cudaEventRecord", start, stream)
    yield
    call("cudaEventRecord", end, borrow_stream(device))
    timed.append((start, end))
