"""Reads the global random generators. It runs at every step, so it copies only those that have changed."""

import ctypes
import marshal
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

_MOST_ENTRIES = 1024  # the catalog is never trimmed


def _fields(value: object) -> bytes:
    """The memory of an object that is written in C. It shows a change far sooner than its methods would."""
    start = object.__basicsize__
    return ctypes.string_at(id(value) + start, type(value).__basicsize__ - start)


def _state_of(generator: torch.Generator) -> bytes:
    state = generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def _numpy_state(generator: Any) -> tuple[Any, ...] | None:
    state = generator.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return None
    return state["state"]["key"].tobytes(), state["state"]["pos"], state["has_gauss"], state["gauss"]


@dataclass
class _Known:
    signature: object
    state: bytes | tuple[int, int]
    """Marshalled, or where the catalog has that."""
    updates: int = 0
    """At how many it has been seen."""


class RandomState:
    def __init__(self, add_to_catalog: Callable[[bytes, int], int]) -> None:
        self._add_to_catalog, self._entries = add_to_catalog, 0
        self._known: dict[str, _Known] = {}

    def read(self, at_update: bool) -> dict[str, Any]:
        """A state that has lasted for a whole step goes into the catalog, and is not logged again."""
        python = random.getstate.__self__  # type: ignore[attr-defined]
        self._refresh("python", (_fields(python), python.gauss_next), random.getstate)
        if module := sys.modules.get("numpy.random"):
            numpy = module.get_state.__self__
            signature = _fields(numpy), _fields(module.get_bit_generator())
            self._refresh("numpy", signature, lambda: _numpy_state(numpy))
        cpu = _state_of(torch.default_generator)
        self._refresh("cpu", cpu, lambda: cpu)
        for known in self._known.values() if at_update else ():
            known.updates += 1
            if known.updates == 2 and self._entries < _MOST_ENTRIES and isinstance(known.state, bytes):
                self._entries += 1
                known.state = self._add_to_catalog(known.state, len(known.state)), len(known.state)
        generators = torch.cuda.default_generators
        own = torch.cuda.current_device() if generators else None
        used = {n: _state_of(each) for n, each in enumerate(generators) if n == own or each.get_offset()}
        return {"host": {name: each.state for name, each in self._known.items()}, "gpus": used, "gpu": own}

    def _refresh(self, name: str, signature: object, read: Callable[[], Any]) -> None:
        if name not in self._known or self._known[name].signature != signature:
            self._known[name] = _Known(signature, marshal.dumps(read(), 2))
