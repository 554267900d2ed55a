"""Groups the optimizers' updates into the script's iterations, which are the steps that users count.

An iteration goes on until an optimizer steps again, or the script comes round its loop. So its end is certain
at once only if no other optimizer is left that could step in it. Otherwise the end mark gives a forecast, and
the next begin mark says whether that was right.
"""

import itertools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from mulligan.hooks.counters import Counter, loop_that_moved, read_counters
from mulligan.hooks.shim import lib
from mulligan.hooks.wrapping import wrap

_STEP_FILE = sys.modules["torch.optim.optimizer"].__file__  # whose loop over hooks is not the script's

Site = list[tuple[CodeType, int]]
"""The place of a call in each frame, from the outermost."""


@dataclass(eq=False)
class _History:
    """Of one optimizer."""

    optimizer: "weakref.ref[Optimizer]"
    last: int
    """The iteration in which it last stepped, or was made."""
    due: int
    made: int = field(default_factory=itertools.count().__next__)
    updates: int = 1
    """How many it took then. DeepSpeed steps one optimizer for each parameter group in turn."""
    first: tuple[int, int] | None = None
    """The iteration in which it first stepped, and how many others had stepped in that."""
    site: Site = field(default_factory=list)
    counters: list[Counter] = field(default_factory=list)
    depth: int | None = None
    """Of the innermost loop that has come round between two of its updates."""
    was_alone: bool = False
    """No other optimizer stepped in its last iteration."""
    is_inner: bool = False

    @property
    def groups(self) -> int:
        """A wrapper may share them with its inner optimizer, and never step by itself."""
        return id(getattr(self.optimizer(), "param_groups", self))


def _frames() -> list[FrameType]:
    """From the outermost. Its own would make a cycle, and keep the script's alive."""
    frames = []
    frame: FrameType | None = sys._getframe(2)
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _is_above(one: Site, other: Site) -> bool:
    """Whether it comes first, in the function from which the two calls part."""
    parting = (pair for pair in zip(one, other, strict=False) if pair[0] != pair[1])
    return next((ours[0] is theirs[0] and ours[1] < theirs[1] for ours, theirs in parting), False)


def _pass() -> tuple[int, int]:
    """Differs once another forward or backward pass has begun."""
    backward = torch._C._current_graph_task_id()
    return backward, torch._C._autograd._get_sequence_nr() if backward < 0 else 0


class Iterations:
    def __init__(self) -> None:
        self.number = -1
        self.is_first = True
        """Whether an iteration ended just before this update, under the number that it had then."""
        self._histories: dict[int, _History] = {}
        self._updates: dict[_History, set[int]] = {}
        """Of this iteration. Each is known by its optimizer and its first parameter."""
        self._unexpected: set[_History] = set()
        """Its last optimizers, from one that had a pass of its own and was not due."""
        self._latest: _History | None = None
        """None if the next pass begins an iteration, whichever optimizer follows it."""
        self._pass: tuple[int, int] | None = None
        self._is_updating = False

    def install(self) -> None:
        wrap(Optimizer, "add_param_group", self._around_new_parameters)

    def _around_new_parameters(
        self, original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        if id(optimizer) not in self._histories and not self._is_updating:
            self._latest = self._pass = None
        self._history(optimizer)
        return original(optimizer, *args, **kwargs)

    def _history(self, optimizer: Optimizer) -> _History:
        if (key := id(optimizer)) not in self._histories:
            reference = weakref.ref(optimizer, lambda _: self._histories.pop(key, None))
            self._histories[key] = _History(reference, self.number, self.number + 1)
        return self._histories[key]

    def note_inner(self, optimizer: Optimizer) -> None:
        """It steps within another's update."""
        self._history(optimizer).is_inner = True

    def begin(self, optimizer: Optimizer) -> None:
        """Places an update. One that is tried again after an exception keeps its place."""
        if self._is_updating:
            return
        history, frames, has_own_pass = self._history(optimizer), _frames(), _pass() != self._pass
        site = [(frame.f_code, frame.f_lasti) for frame in frames]
        callers = (frame for frame in frames if frame.f_code.co_filename != _STEP_FILE)
        counters = read_counters(callers) if has_own_pass and len(self._histories) > 1 else []
        part = next((id(each) for group in optimizer.param_groups for each in group["params"]), 0)
        if has_own_pass:
            self._learn_loop(history, counters)
            is_new = self._has_come_round(history, site, counters)
        else:
            is_new = part in self._updates.get(history, ())
        # As when one model is trained after another: the unexpected updates were an iteration of their own.
        if was_miscounted := is_new and history in self._unexpected:
            self._advance(self._unexpected)
        if is_new:
            self._advance(set())
        elif self._unexpected or (has_own_pass and history.due != self.number):
            self._unexpected.add(history)
        history.first = history.first or (self.number, len(self._updates))
        history.site, history.counters, history.is_inner = site, counters, False
        self._updates.setdefault(history, set()).add(part)
        self.is_first, self._latest, self._is_updating = is_new and not was_miscounted, history, True

    def _learn_loop(self, history: _History, counters: list[Counter]) -> None:
        moved, was_known = loop_that_moved(history.counters, counters), history.depth is not None
        history.depth = None if moved is None else max(moved, history.depth or 0)
        if moved is not None and not was_known and history in self._updates and not self._unexpected:
            # Optimizers that take turns looked like an inner loop until now.
            others = (loop_that_moved(history.counters, each.counters) for each in self._updates)
            self.number += sum(depth is not None and depth <= moved for depth in others)

    def _has_come_round(self, history: _History, site: Site, counters: list[Counter]) -> bool:
        latest = self._latest
        if latest is None or latest.first is None or history in self._updates:
            return True
        moved = loop_that_moved(latest.counters, counters)
        depths = [each.depth for each in (latest, history) if each.depth is not None]
        # Until an optimizer has stepped twice, the innermost loop may be one over the optimizers.
        if moved is not None and moved <= max(depths, default=len(counters) - 2):
            return True
        if site != latest.site:
            return _is_above(site, latest.site)
        if depths:
            return False
        # With no counter, one line steps them in the order in which they began together, or else were made.
        first = history.first or (self.number, len(self._updates))
        return first < latest.first if first[0] == latest.first[0] else history.made < latest.made

    def _advance(self, kept: set[_History]) -> None:
        members = self._updates.keys() - kept
        for history in members:
            history.last, history.due = self.number, self.number + max(self.number - history.last, 1)
            history.updates, history.was_alone = len(self._updates.pop(history)), len(members) == 1
        self.number, self._unexpected = self.number + 1, set()

    def end(self) -> int:
        """Says whether the update that has begun is the last of its iteration, as an mg_ending."""
        assert self._latest
        self._is_updating, self._pass = False, _pass()
        stepped = {each.groups for each in self._updates}
        idle = [h for h in list(self._histories.values()) if not (h.is_inner or h.groups in stepped)]
        is_unfinished = any(len(parts) < each.updates for each, parts in self._updates.items())
        if is_unfinished or any(each.due == self.number and not each.was_alone for each in idle):
            return int(lib.MG_END_PENDING)
        if self._unexpected or not all(_is_above(each.site, self._latest.site) for each in idle):
            return int(lib.MG_END_LIKELY)
        self._latest = None
        return int(lib.MG_END_CERTAIN)
