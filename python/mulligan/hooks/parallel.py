"""What DDP, FSDP and pipeline stages keep on the device that no optimizer knows of."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mulligan.hooks.shim import lib
from mulligan.hooks.tensors import Range, local_part, storages
from mulligan.hooks.wrapping import AnyFunction, LateWrap, wrap

_HOOKS_THAT_KEEP_NOTHING = "torch.distributed.algorithms.ddp_comm_hooks.default_hooks"
_STAGE = "torch.distributed.pipelining.stage", "_PipelineStageBase"


class Outputs:
    """The last training forward pass's results. Scripts keep them across the update, but seldom read them."""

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


@dataclass
class _DdpModel:
    parameters: list[torch.Tensor]
    buckets: list[Range]
    is_exposed: bool = False
    """A communication hook gets the buckets, and may keep them."""
    will_write: bool = False
    """Its next backward pass fills the buckets."""
    reports_writes: bool = False


class DataParallelModels:
    """DistributedDataParallel's buckets, frozen weights and last outputs."""

    def __init__(self, outputs: Outputs) -> None:
        self._models: weakref.WeakKeyDictionary[DistributedDataParallel, _DdpModel] = (
            weakref.WeakKeyDictionary()
        )
        self._outputs = outputs

    def install(self) -> None:
        wrap(DistributedDataParallel, "_ddp_init_helper", self._around_init)
        wrap(torch.distributed, "_register_comm_hook", self._around_new_hook)
        wrap(DistributedDataParallel, "_post_forward", self._around_output)
        wrap(torch._C._distributed_c10d.Reducer, "_rebuild_buckets", self._around_rebuild)

    @property
    def count(self) -> int:
        return len(self._models)

    def scratch(self) -> list[Range]:
        """The buckets that the script could never reach. During a backward pass there are none."""
        if not self._models or torch._C._current_graph_task_id() != -1:
            return []
        return [
            bucket
            for model, known in self._models.items()
            if not (known.is_exposed or model.gradient_as_bucket_view)
            for bucket in known.buckets
        ]

    def viewed_buckets(self) -> set[int]:
        """The addresses of the buckets that the gradients are views of."""
        viewed = (known for model, known in self._models.items() if model.gradient_as_bucket_view)
        return {address for known in viewed for address, _ in known.buckets}

    def bucket_views(self) -> Iterator[tuple[int, torch.Tensor]]:
        """Parameter ids and gradients, where those views are the script's only access to the buckets."""
        for model, known in self._models.items():
            is_prompt = not getattr(model, "batched_grad_copy", False)  # or a write is reported early
            if model.gradient_as_bucket_view and is_prompt and not known.is_exposed:
                for parameter in known.parameters:
                    if (gradient := local_part(parameter.grad)) is not None:
                        yield id(parameter), gradient

    def report_writes(self, listener: Callable[[int], None]) -> None:
        """After the next forward pass, gives it each parameter's id just before DDP writes its gradient."""
        for model, known in self._models.items():
            known.will_write = False
            if model.gradient_as_bucket_view and not known.reports_writes:
                known.reports_writes = True
                for parameter in (each for each in known.parameters if each.requires_grad):
                    hook = functools.partial(_before_accumulating, known, parameter, listener)
                    torch.autograd.graph.get_gradient_edge(parameter).node.register_prehook(hook)

    def frozen_parameters(self) -> Iterator[torch.Tensor]:
        for model in self._models:
            yield from (parameter for parameter in model.module.parameters() if not parameter.requires_grad)

    def _around_init(
        self,
        original: AnyFunction,
        model: DistributedDataParallel,
        parameters: list[torch.Tensor],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        result = original(model, parameters, *args, **kwargs)
        if lib.mulligan_attached():
            self._models[model] = _DdpModel(parameters, _Buckets(model.reducer).found)
        return result

    def _known(self, reducer: Any) -> _DdpModel | None:
        return next((known for model, known in self._models.items() if model.reducer is reducer), None)

    def _around_new_hook(self, original: Callable[..., None], reducer: Any, state: Any, hook: Any) -> None:
        original(reducer, state, hook)
        # One that PyTorch has wrapped around another has a closure.
        is_plain = getattr(hook, "__module__", "") == _HOOKS_THAT_KEEP_NOTHING and not hook.__closure__
        if known := self._known(reducer):
            known.is_exposed |= not is_plain

    def _around_rebuild(self, original: Callable[[Any], bool], reducer: Any) -> bool:
        rebuilt = original(reducer)
        if not torch.compiler.is_compiling() and rebuilt and (known := self._known(reducer)):
            known.buckets = _Buckets(reducer).found
        return rebuilt

    def _around_output(self, original: AnyFunction, model: DistributedDataParallel, output: Any) -> Any:
        self._outputs.note(output)
        if not torch.compiler.is_compiling() and (known := self._models.get(model)):
            known.will_write = torch.is_grad_enabled() and model.require_backward_grad_sync
        return original(model, output)


def _before_accumulating(
    known: _DdpModel, parameter: Any, listener: Callable[[int], None], _: object
) -> None:
    """Only a post-accumulate hook could run the script's code between here and DDP's write."""
    if not torch.compiler.is_compiling() and known.will_write and not parameter._post_accumulate_grad_hooks:
        listener(id(parameter))


class _Buckets(TorchDispatchMode):
    """DDP hides its buckets, but calls `zeros_like` on each when asked. This intercepts those calls."""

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


class ShardedModels:
    """The frozen shards and last outputs of both versions of FSDP."""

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

    @property
    def count(self) -> int:
        return len(self._roots)

    def frozen_parameters(self) -> Iterator[torch.Tensor]:
        for model in self._roots:
            yield from (parameter for parameter in model.parameters() if not parameter.requires_grad)

    def _around_forward(self, original: AnyFunction, model: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(model, *args, **kwargs)
        if model._is_root:
            self._note(model, output)
        return output

    def _around_output(self, original: AnyFunction, state: Any, output: Any) -> Any:
        if state._is_root:
            self._note(state._modules[0], output)
        return original(state, output)

    def _note(self, root: torch.nn.Module, output: Any) -> None:
        if not torch.compiler.is_compiling():
            self._roots[root] = None
            self._outputs.note(output)


class Pipelines:
    """What a stage of `torch.distributed.pipelining` keeps for each microbatch until the next step."""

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

    def _around_receive(self, original: AnyFunction, *args: Any, **kwargs: Any) -> Any:
        receives = original(*args, **kwargs)
        for buffer in (receive.tensor for receive in receives):
            if buffer.is_cuda and buffer.nbytes == buffer.untyped_storage().nbytes():
                self._buffers.add(buffer.untyped_storage())
                self._on_overwrite(buffer.data_ptr())
        return receives

    def _around_forward(self, original: AnyFunction, stage: Any, *args: Any, **kwargs: Any) -> Any:
        output = original(stage, *args, **kwargs)
        if stage.is_last:
            self._outputs.note(output, first=len(stage.output_chunks) <= 1)
        return output
