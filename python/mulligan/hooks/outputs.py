"""What the last training forward pass returned. Scripts keep it across the update, but seldom read it."""

import weakref
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from mulligan.hooks.tensors import storages


class Outputs:
    def __init__(self) -> None:
        self._storages: list[weakref.ref[torch.UntypedStorage]] = []

    def note(self, output: Any, first: bool = True) -> None:
        """A pass that is not `first` adds to the earlier ones, as a pipeline's microbatches do."""
        # Outputs of an evaluation are there to be read.
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            earlier = [] if first else self._storages
            self._storages = earlier + [weakref.ref(storage) for storage in storages(tree_leaves(output))]

    def alive(self) -> list[torch.UntypedStorage]:
        return [storage for known in self._storages if (storage := known()) is not None]
