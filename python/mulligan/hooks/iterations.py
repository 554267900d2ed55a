"""Groups the optimizers' updates into the script's iterations, which are the steps that users count.

An iteration lasts until the script's loop goes round. So an update is certainly its last only if no other
could still follow. Otherwise the end mark gives a forecast, and the next begin mark says if that was right.
"""

import dis
import functools
import inspect
import itertools
import sys
import weakref
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from mulligan.hooks.shim import lib
from mulligan.hooks.wrapping import AnyFunction, wrap

_HOLD_LOCALS = {"locals", "vars", "exec"}
_STEP_FILE = sys.modules["torch.optim.optimizer"].__file__  # whose loop over hooks is not the script's

Site = list[tuple[CodeType, int]]
"""The place of a call in each frame, from the outermost."""
_MOST_REPEATS = 32  # an inner loop with more updates than this is taken for an epoch


class _Counter(NamedTuple):
    """Of a `for` loop that a call is in, such as `step` in `for step in range(100)`."""

    loop: tuple[CodeType, int]
    values: tuple[int, ...]
    """The values of the loop's variables that are integers."""


@functools.lru_cache(maxsize=1024)
def _loops_around(code: CodeType, place: int) -> dict[int, list[str]]:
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


def _read_counters(frame: FrameType) -> list[_Counter]:
    """From the outermost loop inwards."""
    code = frame.f_code
    # Before Python 3.13, a function's variables are copied into the dictionary that `locals` returns.
    is_copied = sys.version_info < (3, 13) and code.co_flags & inspect.CO_OPTIMIZED
    if not (loops := _loops_around(code, frame.f_lasti)) or (is_copied and _HOLD_LOCALS & {*code.co_names}):
        return []
    variables = frame.f_locals
    counters = [
        _Counter((code, start), tuple(value for value in map(variables.get, names) if type(value) is int))
        for start, names in loops.items()
    ]
    if is_copied:
        variables.clear()  # or it would keep tensors alive
    return counters


def _loop_that_moved(before: list[_Counter], after: list[_Counter]) -> int | None:
    """The depth of the outermost loop that both calls are in, and whose counter has changed."""
    shared = itertools.takewhile(lambda pair: pair[0].loop == pair[1].loop, zip(before, after, strict=False))
    return next((depth for depth, (old, new) in enumerate(shared) if old.values != new.values), None)


@dataclass(eq=False)
class _History:
    """Of one optimizer."""

    optimizer: "weakref.ref[Optimizer]"
    last: int
    """The iteration in which it last stepped, or was made."""
    due: int
    """The iteration in which it is expected to step next."""
    made: int = field(default_factory=itertools.count().__next__)
    updates: int = 1
    """How many it made in its last iteration. DeepSpeed steps one optimizer for each parameter group."""
    first: tuple[int, int] | None = None
    """The iteration in which it first stepped, and how many others had stepped in that."""
    site: Site = field(default_factory=list)
    counters: list[_Counter] = field(default_factory=list)
    depth: int | None = None
    """The depth of the innermost loop that has gone round between two of its updates."""
    lowest: Site = field(default_factory=list)
    """The site furthest down that loop's body at which it has stepped."""
    was_alone: bool = False
    """No other optimizer stepped in its last iteration."""
    is_inner: bool = False

    @property
    def groups(self) -> int:
        """The id of its `param_groups`. A wrapper that never steps may share its inner optimizer's."""
        return id(getattr(self.optimizer(), "param_groups", self))


def _frames() -> list[FrameType]:
    """From the outermost. Holding this function's own frame would make a cycle that keeps them all alive."""
    frames = []
    frame: FrameType | None = sys._getframe(2)
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _fork_depth(one: Site, other: Site) -> int | None:
    """The depth of the function in which the two call stacks first differ, if it is the same function."""
    depths = (depth for depth, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next((depth if one[depth][0] is other[depth][0] else None for depth in depths), None)


def _is_above(one: Site, other: Site) -> bool:
    return (depth := _fork_depth(one, other)) is not None and one[depth][1] < other[depth][1]


def _precedes(one: Site, other: Site) -> bool:
    """Whether both are in the body of the same loop, and `one` comes first."""
    if (depth := _fork_depth(one, other)) is None:
        return False
    return _is_above(one, other) and _loops_around(*one[depth]) == _loops_around(*other[depth])


def _has_own_loop(one: Site, other: Site) -> bool:
    if (depth := _fork_depth(one, other)) is None:
        return False
    # The innermost frames are the same for all updates, and loop over the step's hooks.
    shared = next((n for n, (a, b) in enumerate(zip(one[::-1], other[::-1], strict=False)) if a != b), 0)
    helpers = one[depth + 1 : len(one) - shared]
    own_loops = _loops_around(*one[depth]).keys() - _loops_around(*other[depth]).keys()
    return bool(own_loops) or any(_loops_around(*each) for each in helpers)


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
        """This iteration's updates. Each is known by its optimizer and the id of its first parameter."""
        self._unexpected: set[_History] = set()
        """This iteration's optimizers, starting with the first that had a pass of its own and was not due."""
        self._latest: _History | None = None
        """None if the next pass begins an iteration, whichever optimizer follows it."""
        self._pass: tuple[int, int] | None = None
        self._is_updating = False
        self._site: Site = []
        self._repeats = 0
        """How often an optimizer has stepped again in this iteration."""

    def install(self) -> None:
        wrap(Optimizer, "add_param_group", self._around_new_parameters)

    def _around_new_parameters(
        self, original: AnyFunction, optimizer: Optimizer, *args: Any, **kwargs: Any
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
        """This optimizer steps within another's update."""
        self._history(optimizer).is_inner = True

    def begin(self, optimizer: Optimizer) -> None:
        """Decides which iteration an update is in. One that is retried after an exception stays there."""
        if self._is_updating:
            return
        history, frames, has_own_pass = self._history(optimizer), _frames(), _pass() != self._pass
        site = [(frame.f_code, frame.f_lasti) for frame in frames]
        self._site, counters = site, []
        if has_own_pass and len(self._histories) > 1:
            callers = (frame for frame in frames if frame.f_code.co_filename != _STEP_FILE)
            counters = [counter for frame in callers for counter in _read_counters(frame)]
        part = next((id(each) for group in optimizer.param_groups for each in group["params"]), 0)
        if has_own_pass:
            self._learn_loop(history, counters)
            is_new = self._begins_iteration(history, site, counters)
        else:
            is_new = part in self._updates.get(history, ())
        # As when one model is trained after another: the unexpected updates were an iteration of their own.
        if was_miscounted := is_new and history in self._unexpected:
            self._advance(self._unexpected)
        if is_new:
            self._advance(set())
        elif history in self._updates:
            self._repeats += has_own_pass
        elif self._unexpected or (has_own_pass and history.due != self.number):
            self._unexpected.add(history)
        history.first = history.first or (self.number, len(self._updates))
        history.site, history.counters, history.is_inner = site, counters, False
        if not _precedes(site, history.lowest):
            history.lowest = site
        self._updates.setdefault(history, set()).add(part)
        self.is_first, self._latest, self._is_updating = is_new and not was_miscounted, history, True

    def has_gone_round(self) -> bool:
        """Whether the script is now further up its loop than at its last update."""
        return _is_above([(frame.f_code, frame.f_lasti) for frame in _frames()], self._site)

    def _learn_loop(self, history: _History, counters: list[_Counter]) -> None:
        moved, was_known = _loop_that_moved(history.counters, counters), history.depth is not None
        history.depth = None if moved is None else max(moved, history.depth or 0)
        if moved is not None and not was_known and history in self._updates and not self._unexpected:
            # Optimizers that take turns looked like an inner loop until now.
            others = (_loop_that_moved(history.counters, each.counters) for each in self._updates)
            self.number += sum(depth is not None and depth <= moved for depth in others)

    def _begins_iteration(self, history: _History, site: Site, counters: list[_Counter]) -> bool:
        latest = self._latest
        if latest is None or latest.first is None:
            return True
        if history in self._updates:
            if site == latest.site:
                return history is not latest or not self._is_in_inner_loop(history)
            return not (_precedes(latest.site, site) and self._has_other_optimizers(history))
        moved = _loop_that_moved(latest.counters, counters)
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

    def _has_other_optimizers(self, history: _History) -> bool:
        return any(not h.is_inner and h.groups != history.groups for h in list(self._histories.values()))

    def _is_in_inner_loop(self, history: _History) -> bool:
        """Whether it makes a few updates for each of another optimizer's, as a GAN's critic does."""
        assert history.first
        for other in list(self._histories.values()) if self._repeats < _MOST_REPEATS else ():
            last, gap = other.last, other.due - other.last
            if other in self._updates:
                last, gap = self.number, self.number - other.last
            alternates = last > history.first[0] and last >= self.number - 1 and gap <= _MOST_REPEATS
            if alternates and _has_own_loop(history.site, other.site):
                return True
        return False

    def _may_repeat(self, latest: _History) -> bool:
        """Whether an optimizer that has stepped in this iteration may do so again."""
        return self._has_other_optimizers(latest) and (
            any(_precedes(latest.site, each.lowest) for each in self._updates)
            or self._is_in_inner_loop(latest)
        )

    def _advance(self, kept: set[_History]) -> None:
        members = self._updates.keys() - kept
        for history in members:
            history.last, history.due = self.number, self.number + max(self.number - history.last, 1)
            history.updates, history.was_alone = len(self._updates.pop(history)), len(members) == 1
        self.number, self._unexpected, self._repeats = self.number + 1, set(), 0

    def end(self) -> int:
        """Says whether the update that has begun is the last of its iteration, as an mg_ending."""
        assert self._latest
        self._is_updating, self._pass = False, _pass()
        stepped = {each.groups for each in self._updates}
        idle = [h for h in list(self._histories.values()) if not (h.is_inner or h.groups in stepped)]
        is_unfinished = any(len(parts) < each.updates for each, parts in self._updates.items())
        if is_unfinished or any(each.due == self.number and not each.was_alone for each in idle):
            return int(lib.MG_END_PENDING)
        are_past = all(_is_above(each.site, self._latest.site) for each in idle)
        if self._unexpected or not are_past or self._may_repeat(self._latest):
            return int(lib.MG_END_LIKELY)
        self._latest = None
        return int(lib.MG_END_CERTAIN)
