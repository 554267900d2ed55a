"""Fills a template's blanks several times faster than a `StateWalk`, with loops that run in C.

It knows where the last walk found each value. It gives up on any difference, and a walk takes over.
"""

import weakref
from collections.abc import Iterable
from itertools import chain, compress, count
from operator import attrgetter, itemgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mulligan.hooks.state_walker import CONSTANTS, Outline, StateWalk, Words, is_partitioned

_flatten = chain.from_iterable
_values = methodcaller("values")
_tables = itemgetter("_parameters", "_buffers", "_modules")
_non_persistent = itemgetter("_non_persistent_buffers_set")
_distribution = attrgetter("_spec.placements", "_spec.tensor_meta")
_mesh = attrgetter("_spec.mesh")
_local = attrgetter("_local_tensor")


def _pick(values: list[Any], places: list[int]) -> list[Any]:
    return list(map(values.__getitem__, places))


def _flatten_state(modules: list[Any], optimizers: list[Any]) -> tuple[list[Any], list[Any]]:
    """All values, with the numbers in the order of a walk, and the sizes and keys of their containers."""
    attributes = list(map(vars, modules))
    tables = list(_flatten(map(_tables, attributes)))
    structure = [list(map(len, tables)), list(_flatten(map(_non_persistent, attributes)))]
    tables = list(filter(None, tables))
    values = list(_flatten(map(_values, tables)))
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            tables.append(group)
            for value in group.values():
                if type(value) in (list, tuple):
                    structure.append([type(value), len(values), len(value)])
                    values += value
                else:
                    values.append(value)
        state = (optimizer.optim if is_partitioned(optimizer) else optimizer).state
        structure.append([len(optimizer.param_groups), len(state)])
        tables += state.values()
        values += state
        values += _flatten(map(_values, state.values()))
    structure += list(map(len, tables)), list(_flatten(map(methodcaller("keys"), tables)))
    structure += list(map(type, values)), list(map(type, modules + optimizers))
    return values, structure


def _where(flags: Iterable[bool]) -> list[int]:
    return list(compress(count(), flags))


class StateCache:
    """It holds nothing of the script's but names, classes and weak references."""

    def __init__(
        self,
        walk: StateWalk,
        roots: list[nn.Module],
        optimizers: list[Optimizer],
        layouts: tuple[Outline, ...],
    ) -> None:
        """Raises if the state is not of the usual kind: flat, and all of it described."""
        self._modules = list(map(weakref.ref, walk.modules))
        self._roots = list(map(id, roots))
        values, self._structure = _flatten_state(walk.modules, optimizers)
        self._children = _where(isinstance(value, nn.Module) for value in values)
        self._constants = _where(type(value) in CONSTANTS for value in values)
        self._integers = _where(type(value) is int for value in values)
        self._floats = _where(isinstance(value, float) for value in values)
        self._mentions = _where(isinstance(value, Tensor) for value in values)
        kinds = self._children, self._constants, self._integers, self._floats, self._mentions
        places = {id(values[place]): place for place in self._mentions}
        self._found = found = [places[id(tensor)] for tensor in walk.tensors]
        self._sharded = list(compress(found, (layout[0] == "sharded" for layout in layouts)))
        local = [(layout[1] if layout[0] == "sharded" else layout)[0] for layout in layouts]
        if sum(map(len, kinds)) != len(values) or "missing" in local:
            raise ValueError("only a walk can follow this state")
        self._on_device = list(compress(found, (kind == "device" for kind in local)))
        self._on_host = list(compress(found, (kind == "host" for kind in local)))
        self._identity = self._identify(values)
        self._unwrap(values)
        # What torch.compile checks its inputs with: class, dtype, device, shape, strides and dispatch keys.
        guards: Any = torch._C._dynamo.guards.TensorGuards
        self._guards = guards(*_pick(values, found), dynamic_dims_sizes=None, dynamic_dims_strides=None)
        words = self.words(roots, optimizers)
        if not words or words.packed() != walk.words().packed():
            raise ValueError("a walk puts the words in another order")

    def _identify(self, values: list[Any]) -> list[Any]:
        """A tensor may be replaced by another, as long as the same ones are tied."""
        first: dict[int, int] = {}
        sharded = _pick(values, self._sharded)
        return [
            list(map(id, _pick(values, self._children))),
            _pick(values, self._constants),
            list(map(first.setdefault, map(id, _pick(values, self._mentions)), count())),
            list(map(_distribution, sharded)),
            list(map(id, map(_mesh, sharded))),
        ]

    def _unwrap(self, values: list[Any]) -> None:
        for place in self._sharded:
            values[place] = _local(values[place])

    def words(self, roots: list[nn.Module], optimizers: list[Optimizer]) -> Words | None:
        modules = [module for reference in self._modules if (module := reference()) is not None]
        if len(modules) != len(self._modules) or list(map(id, roots)) != self._roots:
            return None
        values, structure = _flatten_state(modules, optimizers)
        if structure != self._structure or self._identify(values) != self._identity:
            return None
        self._unwrap(values)
        if not self._guards.check(*_pick(values, self._found)):
            return None
        tensors = _pick(values, self._on_device)
        addresses = list(map(Tensor.data_ptr, tensors))
        if 0 in addresses:
            return None
        floats = _pick(values, self._floats) + list(map(Tensor.item, _pick(values, self._on_host)))
        return Words(_pick(values, self._integers) + addresses, floats, tensors, addresses)
