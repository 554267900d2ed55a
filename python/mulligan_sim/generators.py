"""The random state that an operator's message carries. In a CUDA graph it is read on the device."""

import functools
import weakref
from typing import Any

import torch

# A seed and an offset; or the tensors that will hold them at each replay, and what to add to the offset.
State = tuple[int, int] | list[Any]

_MOST_GENERATORS = 16


class _Capture:
    """Stands in for the generators' own device tensors, which PyTorch 2.11 does not hand out."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self._states = torch.empty(_MOST_GENERATORS, 2, dtype=torch.int64, device="cuda")
        self._generators: list[torch.Generator] = []
        self._draws = 0

    def draw(self, generator: torch.Generator) -> State:
        if generator not in self._generators:
            self._generators.append(generator)
        self._draws += 1
        # Real offsets are multiples of four, so no eager operator gets the same numbers.
        return [*self._states[self._generators.index(generator)], 4 * self._draws + 1]

    def refill(self) -> None:
        for index, generator in enumerate(self._generators):
            self._states[index, 0].fill_((generator.initial_seed() + 2**63) % 2**64 - 2**63)
            self._states[index, 1].fill_(generator.get_offset())


_captures: weakref.WeakKeyDictionary[Any, _Capture] = weakref.WeakKeyDictionary()
_latest: list[_Capture] = []


def state(generator: torch.Generator) -> State:
    """Call it before PyTorch's kernel, which advances the offset, and outside any bracket."""
    if not torch.cuda.is_current_stream_capturing():
        return generator.initial_seed(), generator.get_offset()
    if _latest:
        return _latest[0].draw(generator)
    seed, offset, within_graph = generator.philox_state(0)
    return [seed, offset, int(within_graph)]


def install() -> None:
    if hasattr(torch.Generator, "philox_state"):
        return
    graph: Any = torch.cuda.CUDAGraph
    begin, replay = graph.capture_begin, graph.replay

    @functools.wraps(begin)
    def capture_begin(self: Any, *args: Any, **kwargs: Any) -> None:
        _captures[self] = _Capture()
        _latest[:] = [_captures[self]]
        begin(self, *args, **kwargs)

    @functools.wraps(replay)
    def refill_and_replay(self: Any) -> None:
        if self in _captures:
            _captures[self].refill()
        replay(self)

    graph.capture_begin, graph.replay = capture_begin, refill_and_replay
