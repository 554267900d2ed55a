"""Recognises the flags by which a script learns of a NaN. What it does about one cannot be undone.

Between a test for NaNs and the read, its result may be reduced, negated, converted and summed over the ranks.
So any single value that is read after a test may be a flag. It reports a NaN if it differs from what that
line usually reads, and a test has found a NaN here or may have on another rank.
"""

import functools
import weakref
from collections import deque
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from mulligan.hooks.read_backs import FLOATS, read_hidden, reading
from mulligan.hooks.shim import lib

_MOST_RESULTS = 4096


class FlagHistory:
    """What one place in the code has read after a test."""

    def __init__(self) -> None:
        self._counts = [0, 0]
        self.is_flag = True

    @property
    def usual(self) -> bool | None:
        clear, raised = self._counts
        return raised > clear if self.is_flag and max(clear, raised) > 2 * min(clear, raised) else None

    def add(self, value: object) -> None:
        self._counts[bool(value)] += 1
        self.is_flag &= value in (0, 1)


@functools.lru_cache(maxsize=1024)
def flag_history(code: CodeType, instruction: int) -> FlagHistory:
    return FlagHistory()


class NanTests:
    """The script's tests for NaNs since the last update."""

    def __init__(self) -> None:
        self.unread = 0
        self.overflow_flags = weakref.WeakValueDictionary[int, Tensor]()
        """Those that a gradient scaler has filled in, by `id`."""
        self._has_flags = False
        """Until the script has read one, no test is worth a kernel of ours."""
        self._results = {usual: deque[Tensor](maxlen=_MOST_RESULTS) for usual in (False, True)}
        self._nccl_calls = 0

    def clear(self) -> None:
        self.unread = 0
        for results in self._results.values():
            results.clear()

    def note(self, tested: Tensor, result: Tensor, usual: bool) -> None:
        """The result is `usual` wherever there is no NaN."""
        if tested.dtype not in FLOATS or torch.cuda.is_current_stream_capturing():
            return
        self.unread, self._nccl_calls = self.unread + 1, lib.mulligan_nccl_calls()
        read_hidden(tested, tested.itemsize, FLOATS[tested.dtype])  # a single NaN is never padding
        if self._has_flags:
            self._results[usual].append(result.all() if usual else result.any())

    def describe_flag(self, flag: Tensor, usual: bool) -> Any:
        """Before the flag is read, sends the proxy what the tests have found."""
        with torch._C._DisableTorchDispatch():
            for is_set, results in self._results.items():
                if found := [each for each in results if each.device == flag.device]:
                    stacked = torch.stack(found) if len(found) > 1 else None
                    total = found[0] if stacked is None else stacked.all() if is_set else stacked.any()
                    read_hidden(total, 1, lib.MG_NAN_TEST, is_usually_set=is_set)
                results.clear()
        is_joint = lib.mulligan_nccl_calls() != self._nccl_calls
        return reading(lib.MG_NAN_FLAG, is_usually_set=usual, is_joint=is_joint)

    def note_read(self, history: FlagHistory, value: object) -> None:
        history.add(value)
        self.unread -= history.is_flag
        self._has_flags |= history.is_flag


NAN_TESTS = NanTests()
