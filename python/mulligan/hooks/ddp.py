"""What DistributedDataParallel keeps on the device: buckets, frozen weights and the last outputs."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from mulligan.hooks.outputs import Outputs
from mulligan.hooks.shim import lib
from mulligan.hooks.tensors import Range, local_part
from mulligan.hooks.wrapping import wrap

_HOOKS_THAT_KEEP_NOTHING = "torch.distributed.algorithms.ddp_comm_hooks.default_hooks"


@dataclass
class _Known:
    parameters: list[torch.Tensor]
    buckets: list[Range]
    is_lent: bool = False
    """A communication hook gets the buckets, and may keep them."""
    will_write: bool = False
    """Its next backward pass fills the buckets."""
    tells_of_writes: bool = False


class DataParallelModels:
    def __init__(self, outputs: Outputs) -> None:
        self._models: weakref.WeakKeyDictionary[DistributedDataParallel, _Known] = weakref.WeakKeyDictionary()
        self._outputs = outputs

    def install(self) -> None:
        wrap(DistributedDataParallel, "_ddp_init_helper", self._around_init)
        wrap(torch.distributed, "_register_comm_hook", self._around_new_hook)
        wrap(DistributedDataParallel, "_post_forward", self._around_output)
        wrap(torch._C._distributed_c10d.Reducer, "_rebuild_buckets", self._around_rebuild)

    def scratch(self) -> list[Range]:
        """The buckets that the script has never had. In the middle of a backward pass there are none."""
        if not self._models or torch._C._current_graph_task_id() != -1:
            return []
        return [
            bucket
            for model, known in self._models.items()
            if not (known.is_lent or model.gradient_as_bucket_view)
            for bucket in known.buckets
        ]

    def viewed_buckets(self) -> set[int]:
        """The addresses of those that the gradients are parts of."""
        viewed = (known for model, known in self._models.items() if model.gradient_as_bucket_view)
        return {address for known in viewed for address, _ in known.buckets}

    def bucket_views(self) -> Iterator[tuple[int, torch.Tensor]]:
        """Those gradients with their parameters' ids, where they are the script's only way to the buckets."""
        for model, known in self._models.items():
            is_prompt = not getattr(model, "batched_grad_copy", False)  # or `tell_of_writes` would be early
            if model.gradient_as_bucket_view and is_prompt and not known.is_lent:
                for parameter in known.parameters:
                    if (gradient := local_part(parameter.grad)) is not None:
                        yield id(parameter), gradient

    def tell_of_writes(self, listener: Callable[[int], None]) -> None:
        """After the next forward pass, gives it each parameter's id just before DDP writes its gradient."""
        for model, known in self._models.items():
            known.will_write = False
            if model.gradient_as_bucket_view and not known.tells_of_writes:
                known.tells_of_writes = True
                for parameter in (each for each in known.parameters if each.requires_grad):
                    hook = functools.partial(_before_accumulating, known, parameter, listener)
                    torch.autograd.graph.get_gradient_edge(parameter).node.register_prehook(hook)

    def frozen_parameters(self) -> Iterator[torch.Tensor]:
        for model in self._models:
            yield from (parameter for parameter in model.module.parameters() if not parameter.requires_grad)

    def _around_init(
        self,
        original: Callable[..., Any],
        model: DistributedDataParallel,
        parameters: list[torch.Tensor],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        result = original(model, parameters, *args, **kwargs)
        if lib.mulligan_attached():
            self._models[model] = _Known(parameters, _Buckets(model.reducer).found)
        return result

    def _known(self, reducer: Any) -> _Known | None:
        return next((known for model, known in self._models.items() if model.reducer is reducer), None)

    def _around_new_hook(self, original: Callable[..., None], reducer: Any, state: Any, hook: Any) -> None:
        original(reducer, state, hook)
        # One that PyTorch has wrapped around another has a closure.
        is_plain = getattr(hook, "__module__", "") == _HOOKS_THAT_KEEP_NOTHING and not hook.__closure__
        if known := self._known(reducer):
            known.is_lent |= not is_plain

    def _around_rebuild(self, original: Callable[[Any], bool], reducer: Any) -> bool:
        rebuilt = original(reducer)
        if not torch.compiler.is_compiling() and rebuilt and (known := self._known(reducer)):
            known.buckets = _Buckets(reducer).found
        return rebuilt

    def _around_output(
        self, original: Callable[..., Any], model: DistributedDataParallel, output: Any
    ) -> Any:
        self._outputs.note(output)
        if not torch.compiler.is_compiling() and (known := self._models.get(model)):
            known.will_write = torch.is_grad_enabled() and model.require_backward_grad_sync
        return original(model, output)


def _before_accumulating(known: _Known, parameter: Any, listener: Callable[[int], None], _: object) -> None:
    """Only hooks of this kind would run between here and DDP's write."""
    if not torch.compiler.is_compiling() and known.will_write and not parameter._post_accumulate_grad_hooks:
        listener(id(parameter))


class _Buckets(TorchDispatchMode):
    """DDP does not show its buckets, but it makes zeros like them on request. This sees the calls."""

    def __init__(self, reducer: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found: list[Range] = []
        with self, contextlib.suppress(RuntimeError):  # a sparse gradient's bucket has no tensor
            reducer._get_zeros_like_grad_buckets()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is not torch.ops.aten.zeros_like.default:
            return operator(*args, **(kwargs or {}))
        if (bucket := local_part(args[0])) is not None:
            self.found.append((bucket.data_ptr(), bucket.nbytes))
        return args[0]
