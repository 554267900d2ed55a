"""What both versions of FSDP keep on the device that no optimizer knows of: frozen shards and outputs."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mulligan.hooks.outputs import Outputs
from mulligan.hooks.wrapping import LateWrap


class ShardedModels:
    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs
        self._roots: weakref.WeakKeyDictionary[torch.nn.Module, None] = weakref.WeakKeyDictionary()
        """A set that keeps its order."""
        self.wraps = [
            LateWrap("torch.distributed.fsdp", "FullyShardedDataParallel", "forward", self._around_forward),
            LateWrap(
                "torch.distributed.fsdp._fully_shard._fsdp_state",
                "FSDPState",
                "_register_pre_backward_hook",
                self._around_output,
            ),
        ]

    def frozen_parameters(self) -> Iterator[torch.Tensor]:
        for model in self._roots:
            yield from (parameter for parameter in model.parameters() if not parameter.requires_grad)

    def _around_forward(self, original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(model, *args, **kwargs)
        if model._is_root:
            self._note(model, output)
        return output

    def _around_output(self, original: Callable[..., Any], state: Any, output: Any) -> Any:
        if state._is_root:
            self._note(state._modules[0], output)
        return original(state, output)

    def _note(self, root: torch.nn.Module, output: Any) -> None:
        if not torch.compiler.is_compiling():
            self._roots[root] = None
            self._outputs.note(output)
