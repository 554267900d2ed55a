"""Splits what the script has registered into replicated and private state, and puts it back."""

import contextlib
import random
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.optim.swa_utils import AveragedModel

from mulligan.errors import MulliganError, say
from mulligan.user import Registrable
from mulligan.user.trainer import packing
from mulligan.user.trainer.buckets import Buckets
from mulligan.user.trainer.packing import Packed


class State:
    def __init__(
        self,
        replicated: Sequence[Registrable],
        private: Sequence[Registrable],
        can_regroup: Callable[[], bool] = lambda: True,
    ) -> None:
        for item in (*replicated, *private):
            if not isinstance(item, torch.Generator) and not hasattr(item, "load_state_dict"):
                raise TypeError(f"cannot register a {type(item).__name__}: it has no load_state_dict")
        self._replicated, self._private = list(replicated), list(private)
        self._modules = modules = [item for item in replicated if isinstance(item, nn.Module)]
        self._optimizers = [item for item in replicated if isinstance(item, torch.optim.Optimizer)]
        parameters = [parameter for module in modules for parameter in module.parameters()]
        parameters += self._optimized()
        distributed: list[Any] = [each for each in parameters if packing.is_distributed(each)]
        self._meshes = list(dict.fromkeys(parameter.device_mesh for parameter in distributed))
        gpus = {parameter.device for parameter in parameters if parameter.is_cuda}
        if len(gpus) > 1:
            raise MulliganError("--mode user takes one GPU a rank, and this model is on several")
        if not gpus and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            gpus = {torch.device("cuda", torch.cuda.current_device())}
        self.gpu = next(iter(gpus), None)
        parts = {part: None for module in modules for part in module.modules()}
        self._buckets = [
            Buckets(part, can_regroup)
            for part in parts
            if isinstance(part, nn.parallel.DistributedDataParallel)
        ]
        self._loaded_generators: Any = None

    def replicated(self) -> Packed:
        return packing.pack([_replicated_part(item) for item in self._replicated], self._meshes)

    def private(self) -> Packed:
        state = {
            "buffers": [_private_part(item) for item in self._replicated],
            "objects": [_state_of(item) for item in self._private],
            "buckets": [buckets.state_dict() for buckets in self._buckets],
            "generators": self._generators(),
        }
        return packing.pack(state, self._meshes)

    def gradients(self) -> Packed:
        gradients = [parameter.grad for parameter in self._optimized()]
        dense = [
            (each._indices(), each._values()) if each is not None and each.is_sparse else each
            for each in gradients
        ]
        return packing.pack(dense, self._meshes)

    def has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self._optimized())

    @contextlib.contextmanager
    def checking_optimizers(self) -> Iterator[None]:
        """Only warns, since a registered object may hold an optimizer and give copies of its state."""
        stepped: set[torch.optim.Optimizer] = set()
        with register_optimizer_step_post_hook(lambda optimizer, *_: stepped.add(optimizer)):
            yield
        for optimizer in stepped - {*self._optimizers}:
            saved = {
                id(tensor) for packed in (self.replicated(), self.private()) for tensor in packed.tensors
            }
            values = (value for state in optimizer.state.values() for value in state.values())
            if any(type(value) is Tensor and id(value) not in saved for value in values):
                name = type(optimizer).__name__
                say(f"an optimizer ({name}) that is not registered would be reset by a restart")

    def restore(self, replicated: Packed, private: Packed) -> None:
        own = packing.unpack(private, self._meshes, self.gpu)
        saved = len(own["buffers"]), len(own["objects"]), len(own["buckets"])
        if saved != (len(self._replicated), len(self._private), len(self._buckets)):
            raise MulliganError("the script has registered other objects than those in its checkpoint")
        for buckets, state in zip(self._buckets, own["buckets"], strict=True):
            buckets.load_state_dict(state)
        shared = packing.unpack(replicated, self._meshes, self.gpu)
        for item, state, buffers in zip(self._replicated, shared, own["buffers"], strict=True):
            _load(item, _whole(item, state | buffers) if isinstance(item, nn.Module) else state)
        for item, state in zip(self._private, own["objects"], strict=True):
            _load(item, state)
        self._loaded_generators = own["generators"]
        self.restore_generators()

    def restore_generators(self) -> None:
        """Puts the global random generators back to where the checkpoint had them, if there was one."""
        if loaded := self._loaded_generators:
            version, words, gauss = loaded["python"]
            random.setstate((version, tuple(numpy.frombuffer(words, numpy.uint32).tolist()), gauss))
            name, words, *rest = loaded["numpy"]
            legacy: Any = (name, numpy.frombuffer(words, numpy.uint32), *rest)
            numpy.random.set_state(legacy)
            torch.set_rng_state(loaded["cpu"])
            if loaded["gpu"] is not None:
                torch.cuda.set_rng_state(loaded["gpu"], self.gpu or "cuda")

    def _generators(self) -> dict[str, object]:
        version, words, gauss = random.getstate()
        legacy: Any = numpy.random.get_state()
        return {
            "python": (version, numpy.array(words, numpy.uint32).tobytes(), gauss),
            "numpy": (legacy[0], legacy[1].tobytes(), *legacy[2:]),
            "cpu": torch.get_rng_state(),
            "gpu": None if self.gpu is None else torch.cuda.get_rng_state(self.gpu),
        }

    def _optimized(self) -> list[Any]:
        if not self._optimizers:
            return [parameter for module in self._modules for parameter in module.parameters()]
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return [parameter for group in groups for parameter in group["params"]]


def _state_of(item: Registrable) -> Any:
    return item.get_state() if isinstance(item, torch.Generator) else item.state_dict()


def _load(item: Registrable, state: Any) -> None:
    if isinstance(item, torch.Generator):
        item.set_state(state)
    else:
        item.load_state_dict(state)


def _replicated_part(item: Registrable) -> Any:
    return _entries(item, replicated=True) if isinstance(item, nn.Module) else _state_of(item)


def _private_part(item: Registrable) -> Any:
    return _entries(item, replicated=False) if isinstance(item, nn.Module) else None


def _entries(module: nn.Module, replicated: bool) -> dict[str, Tensor]:
    """Buffers are private, except for the update count of PyTorch's AveragedModel."""
    counts = {id(part.n_averaged) for part in module.modules() if isinstance(part, AveragedModel)}
    return {
        name: value
        for name, value in module.state_dict(keep_vars=True).items()
        if (isinstance(value, nn.Parameter) or id(value) in counts) == replicated
    }


def _whole(module: nn.Module, entries: dict[str, Tensor]) -> dict[str, Tensor]:
    """Adds the modules' versions, without which load_state_dict would convert it as an old format."""
    state: Any = OrderedDict(entries)
    state._metadata = getattr(module.state_dict(), "_metadata", None)
    return dict(entries) if state._metadata is None else state
