"""Knows whether a backward pass may be to come for what a thread has computed."""

import functools
import threading
from typing import Any

import torch

from mulligan.hooks.lines import uncompiled


class Graph(threading.local):
    """It is open once autograd has recorded anything since the last backward pass or optimizer step."""

    _closed_at = 0
    """Each thread numbers its nodes."""

    @property
    def is_open(self) -> bool:
        return torch._C._autograd._get_sequence_nr() != self._closed_at

    def close(self) -> None:
        self._closed_at = torch._C._autograd._get_sequence_nr()

    def install(self) -> None:
        autograd: Any = torch.autograd
        original = autograd._engine_run_backward

        @functools.wraps(original)
        @uncompiled
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            was_at = torch._C._autograd._get_sequence_nr()
            result = original(*args, **kwargs)
            self._closed_at = was_at  # with `create_graph`, it may have recorded more
            return result

        @uncompiled
        def make_context(_: object) -> None:
            """An `autograd.Function` takes a number even where nothing is recorded."""
            self._closed_at += not torch.is_grad_enabled()

        autograd._engine_run_backward = run_backward
        autograd.function.BackwardCFunction.__init__ = make_context


GRAPH = Graph()
