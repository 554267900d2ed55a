"""Tells the shim when memory that the last end mark describes is freed, and so may be reused."""

import functools
import weakref
from typing import Any

import torch

from mulligan.hooks.shim import lib
from mulligan.hooks.tensors import Range
from mulligan.hooks.wrapping import AnyFunction, wrap


class Frees:
    def __init__(self) -> None:
        self._addresses: list[int] | None = None
        self._watched: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._weights: dict[int, Range] = {}
        """By the id of their storage."""
        self._references: list[weakref.ref[torch.UntypedStorage]] = []

    def install(self) -> None:
        # Offloading frees a tensor's memory in this way, and keeps its storage.
        wrap(torch.UntypedStorage, "resize_", self._around_resize)

    def watch(self, tensors: list[torch.Tensor], addresses: list[int]) -> None:
        """Watches the tensors of the export's description, in place of the last step's."""
        if addresses != self._addresses:
            self._addresses = addresses
            with torch._C.DisableTorchFunction():
                storages = list(map(torch.Tensor.untyped_storage, tensors))
            self._watched = {id(storage): weakref.ref(storage, self._freed) for storage in storages}

    def watch_weights(self, blocks: dict[Range, torch.UntypedStorage]) -> None:
        """The proxy checks each of these until it is released."""
        if (weights := dict(zip(map(id, blocks.values()), blocks, strict=True))) != self._weights:
            self._weights = weights
            self._references = [
                weakref.ref(each, functools.partial(self._release, id(each))) for each in blocks.values()
            ]

    @property
    def weights_watched(self) -> int:
        return len(self._weights)

    def _release(self, key: int, _: object = None) -> None:
        if block := self._weights.pop(key, None):
            lib.mulligan_release(*block)

    def _freed(self, _: object = None) -> None:
        self._addresses = None  # another storage may get the same address
        lib.mulligan_state_freed()

    def _around_resize(
        self, original: AnyFunction, storage: torch.UntypedStorage, *args: Any, **kwargs: Any
    ) -> Any:
        if torch.compiler.is_compiling():
            return original(storage, *args, **kwargs)
        if id(storage) in self._watched:
            self._freed()
        self._release(id(storage))
        return original(storage, *args, **kwargs)
