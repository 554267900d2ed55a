"""Optimizer steps inside CUDA graphs, whose hooks fire only at capture. Each replay stands in for them."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from mulligan.hooks.wrapping import wrap


class GraphedSteps:
    def __init__(self, on_step: Callable[[torch.optim.Optimizer], None]) -> None:
        self._on_step = on_step
        self._capturing: list[weakref.ref[torch.optim.Optimizer]] = []
        self._graphs: weakref.WeakKeyDictionary[Any, list[weakref.ref[torch.optim.Optimizer]]]
        self._graphs = weakref.WeakKeyDictionary()

    def install(self) -> None:
        wrap(torch.cuda.CUDAGraph, "capture_begin", self._around_begin)
        wrap(torch.cuda.CUDAGraph, "replay", self._around_replay)

    def note(self, optimizer: torch.optim.Optimizer) -> None:
        self._capturing.append(weakref.ref(optimizer))

    def _around_begin(self, original: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        self._graphs[graph] = self._capturing = []
        return original(graph, *args, **kwargs)

    def _around_replay(self, original: Callable[[Any], None], graph: Any) -> None:
        original(graph)
        for known in self._graphs.get(graph, ()):
            if optimizer := known():
                self._on_step(optimizer)
