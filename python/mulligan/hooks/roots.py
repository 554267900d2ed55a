"""Finds the modules that own the optimizers' parameters. Nothing leads from a parameter to its module."""

import gc
from itertools import chain, compress, starmap
from typing import Any

from torch import nn

from mulligan.hooks.state_walker import Reading


def _all_modules() -> list[nn.Module]:
    # A tuple that another thread is building fails if the list of all objects holds it. So one call that runs
    # no Python, and lets no other thread run, makes the list, searches it and empties it. Only types are
    # looked at, because `isinstance` would wake lazy objects.
    objects: list[Any] = []
    make = map(objects.extend, starmap(gc.get_objects, [()]))
    search = compress(objects, map(nn.Module.__subclasscheck__, map(type, objects)))
    found = list(chain(make, search, starmap(objects.clear, [()])))
    return [module for module in found if module is not None and "_modules" in module.__dict__]


def find_roots(parameters: list[int], device_type: str) -> list[nn.Module]:
    """The outermost owners of the parameters with these ids, in the order of the parameters."""
    modules = _all_modules()
    children = {id(child) for module in modules for child in module.__dict__["_modules"].values()}
    places = {parameter: place for place, parameter in enumerate(parameters)}
    owners = []
    for module in modules:
        if id(module) not in children:
            reading = Reading(device_type)
            try:
                reading.module(module)
            except (KeyError, RecursionError):  # half built, or its own descendant: it has no state dict
                continue
            if (held := set(map(id, reading.tensors))) & places.keys():
                owners.append((held, len(reading.modules), module))
    # A slice of a model, or a second wrapper around it, adds nothing.
    roots: list[tuple[set[int], nn.Module]] = []
    for held, _, module in sorted(owners, key=lambda owner: (-len(owner[0]), -owner[1])):
        if not any(held <= larger for larger, _ in roots):
            roots.append((held, module))
    roots.sort(key=lambda root: min(places[parameter] for parameter in root[0] & places.keys()))
    return [module for _, module in roots]
