"""Describes the training state at the end of each step, so that a checkpoint's memory can be exported."""

import contextlib
import json
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from mulligan.hooks.roots import find_roots
from mulligan.hooks.state_cache import StateCache
from mulligan.hooks.state_walker import Outline, Reading, Words
from mulligan.hooks.template import Template

# The catalog is never trimmed, and a state may change its shape at every step. Past these, a new template
# must wait until the steps have doubled, which lets in a state that has settled at last.
_MOST_TEMPLATES = 512
_MOST_TEMPLATE_BYTES = 32 * 2**20
# A search for modules looks at every object. After these, each must wait for twice as many steps.
_FREE_SEARCHES = 8

Place = tuple[int, int]
"""Where a template is in the catalog, and its size."""


class Described(NamedTuple):
    template: Place
    words: bytes
    tensors: list[torch.Tensor]
    """Those whose addresses are among the words."""
    addresses: list[int]


def _alive(references: Sequence["weakref.ref[Any]"]) -> list[Any]:
    return [value for reference in references if (value := reference()) is not None]


class StateMetadata:
    def __init__(self, add_to_catalog: Callable[[bytes, int], int], device_type: str = "cuda") -> None:
        self._add_to_catalog, self._device_type = add_to_catalog, device_type
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._roots: list[weakref.ref[nn.Module]] = []
        self._frozen: list[tuple[weakref.ref[nn.Module], str]] = []
        """By owner and name, because `swap_tensors` refuses a tensor that has a weak reference."""
        self._searched_for: list[int] = []
        self._steps = self._searches = self._next_search = self._template_bytes = self._last_published = 0
        self._templates: dict[Outline, Place] = {}
        self._template: Place = 0, 0
        self._cache: StateCache | None = None
        self._unavailable: dict[str, Place] = {}

    def include(self, optimizer: Optimizer) -> None:
        self._optimizers.setdefault(id(optimizer), optimizer)

    def frozen_parameters(self) -> list[Any]:
        """Of the modules that are being trained. One that has since been deleted is None."""
        return [getattr(module(), name, None) for module, name in self._frozen]

    def describe(self, stepped: Optimizer) -> Described:
        """All optimizers that have ever stepped, and their modules. It does not raise."""
        self._steps += 1
        try:
            with torch._C.DisableTorchFunction():
                return self._describe(stepped)
        except Exception as error:  # the script's objects can do anything, and training matters more
            return self.unavailable(f"reading its modules and optimizers raised {type(error).__name__}")

    def _describe(self, stepped: Optimizer) -> Described:
        self.include(stepped)
        optimizers = list(self._optimizers.values())
        roots = self._find_roots(optimizers)
        words = self._use_cache(roots, optimizers) or self._read(roots, optimizers)
        if words is None:
            return self.unavailable("the shapes in its model or optimizer have changed too often")
        return Described(self._template, words.packed(), words.tensors, words.addresses)

    def _use_cache(self, roots: list[nn.Module], optimizers: list[Optimizer]) -> Words | None:
        try:
            return self._cache.words(roots, optimizers) if self._cache else None
        except Exception:  # something has become what only a reading expects
            return None

    def _read(self, roots: list[nn.Module], optimizers: list[Optimizer]) -> Words | None:
        had_cache, self._cache = self._cache is not None, None
        reading = Reading(self._device_type)
        models = tuple(map(reading.module, roots))
        outline = models, tuple(map(reading.optimizer, optimizers)), reading.layouts()
        if (template := self._templates.get(outline)) is None:
            full = len(self._templates) >= _MOST_TEMPLATES or self._template_bytes >= _MOST_TEMPLATE_BYTES
            if full and self._steps < 2 * self._last_published:
                return None
            self._last_published = self._steps
            template = self._publish(Template(reading, optimizers, *outline).build())
            self._templates[outline] = template
        if had_cache or template != self._template:
            with contextlib.suppress(Exception):
                self._cache = StateCache(reading, roots, optimizers, outline[2])
        self._template = template
        return reading.words()

    def _find_roots(self, optimizers: list[Optimizer]) -> list[nn.Module]:
        roots = _alive(self._roots)
        parameters = [id(p) for each in optimizers for group in each.param_groups for p in group["params"]]
        changed = parameters != self._searched_for or len(roots) != len(self._roots)
        if changed and self._steps >= self._next_search:
            self._searches += 1
            self._next_search = self._steps + 2 ** max(0, self._searches - _FREE_SEARCHES)
            roots = find_roots(parameters, self._device_type)
            self._roots, self._searched_for = list(map(weakref.ref, roots)), parameters
            self._frozen = [
                (weakref.ref(module), name)
                for root in roots
                for module in root.modules()
                for name, parameter in module.named_parameters(recurse=False)
                if not parameter.requires_grad
            ]
        return roots

    def unavailable(self, reason: str) -> Described:
        """Says why there is no description."""
        if reason not in self._unavailable:
            self._unavailable[reason] = self._publish({"unavailable": reason})
        return Described(self._unavailable[reason], b"", [], [])

    def _publish(self, template: dict[str, Any]) -> Place:
        text = json.dumps(template, separators=(",", ":")).encode()
        self._template_bytes += len(text)
        return self._add_to_catalog(text, len(text)), len(text)
