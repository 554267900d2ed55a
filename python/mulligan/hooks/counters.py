"""Reads the counters of the `for` loops that a call is in, such as `step` in `for step in range(100)`."""

import dis
import functools
import inspect
import itertools
import sys
from types import CodeType, FrameType
from typing import NamedTuple

_HOLD_LOCALS = {"locals", "vars", "exec"}


class Counter(NamedTuple):
    loop: tuple[CodeType, int]
    values: tuple[int, ...]
    """The values of the loop's variables that are integers."""


@functools.lru_cache(maxsize=1024)
def loops_around(code: CodeType, place: int) -> dict[int, list[str]]:
    """The `for` loops around an instruction: where each starts, and the names that it binds."""
    loops, instructions = {}, list(dis.get_instructions(code))
    for index, head in enumerate(instructions):
        if head.opname == "FOR_ITER" and head.offset < place < head.argval:
            binding = itertools.takewhile(
                lambda each: each.opname.startswith(("STORE_", "UNPACK_", "EXTENDED_")),
                instructions[index + 1 :],
            )
            # One instruction may store two names.
            stored = [each.argval for each in binding if each.opname.startswith("STORE_")]
            loops[head.offset] = [n for each in stored for n in ([each] if type(each) is str else each)]
    return loops


def read_counters(frame: FrameType) -> list[Counter]:
    """From the outermost loop inwards."""
    code = frame.f_code
    # Before Python 3.13, a function's variables are copied into the dictionary that `locals` returns.
    is_copied = sys.version_info < (3, 13) and code.co_flags & inspect.CO_OPTIMIZED
    if not (loops := loops_around(code, frame.f_lasti)) or (is_copied and _HOLD_LOCALS & {*code.co_names}):
        return []
    variables = frame.f_locals
    counters = [
        Counter((code, start), tuple(value for value in map(variables.get, names) if type(value) is int))
        for start, names in loops.items()
    ]
    if is_copied:
        variables.clear()  # or it would keep tensors alive
    return counters


def loop_that_moved(before: list[Counter], after: list[Counter]) -> int | None:
    """The depth of the outermost loop that both calls are in, and whose counter has changed."""
    shared = itertools.takewhile(lambda pair: pair[0].loop == pair[1].loop, zip(before, after, strict=False))
    return next((depth for depth, (old, new) in enumerate(shared) if old.values != new.values), None)
