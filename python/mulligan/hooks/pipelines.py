"""What a stage of `torch.distributed.pipelining` keeps for each microbatch from one step to the next."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from mulligan.hooks.outputs import Outputs
from mulligan.hooks.wrapping import LateWrap

_STAGE = "torch.distributed.pipelining.stage", "_PipelineStageBase"


class Pipelines:
    def __init__(self, on_overwrite: Callable[[int], None]) -> None:
        """`on_overwrite` gets the address of a buffer that is about to be received into, all of it."""
        self._on_overwrite = on_overwrite
        self._buffers: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._outputs = Outputs()
        self.wraps = [
            LateWrap(*_STAGE, "_get_recv_ops", self._around_receive),
            LateWrap(*_STAGE, "forward_one_chunk", self._around_forward),
        ]

    def leftovers(self) -> list[torch.UntypedStorage]:
        return [*self._buffers, *self._outputs.alive()]

    def _around_receive(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        receives = original(*args, **kwargs)
        for buffer in (receive.tensor for receive in receives):
            if buffer.is_cuda and buffer.nbytes == buffer.untyped_storage().nbytes():
                self._buffers.add(buffer.untyped_storage())
                self._on_overwrite(buffer.data_ptr())
        return receives

    def _around_forward(self, original: Callable[..., Any], stage: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(stage, *args, **kwargs)
        if stage.is_last:
            self._outputs.note(output, first=len(stage.output_chunks) <= 1)
        return output
