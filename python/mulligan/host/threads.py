"""Reads, hashes and writes on several threads. Each of those releases the GIL."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Even few cores can keep several requests to a file server in flight.
_FEWEST, _MOST = 4, 16


def count() -> int:
    return min(max(len(os.sched_getaffinity(0)), _FEWEST), _MOST)


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """As `map`. After an error no item is begun, and that of the first item is raised once all have ended.

    Unlike an executor's, these threads do not hold up a process that Ctrl-C ends.
    """
    results: dict[int, Result] = {}
    errors: dict[int, Exception] = {}
    waiting = iter(range(len(items)))

    def work() -> None:
        while not errors and (index := next(waiting, None)) is not None:
            try:
                results[index] = function(items[index])
            except Exception as error:
                errors[index] = error

    if len(items) < 2:
        return list(map(function, items))
    threads = [threading.Thread(target=work, daemon=True) for _ in range(min(count(), len(items)))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[min(errors)]
    return [results[index] for index in range(len(items))]
