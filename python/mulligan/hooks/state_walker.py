"""Reads modules and optimizers. It may run at every step, so it must be quick, and not touch the device.

What seldom changes comes back as outlines: nested tuples that hold none of the script's objects but classes,
and that are equal when the same template describes them. What may change at any step goes into two lists.
"""

import sys
from array import array
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

Outline = Any
"""An index into `StateWalk.tensors`, or a tuple that starts with the kind of value."""

_PLAIN = frozenset((Tensor, nn.Parameter))
CONSTANTS = frozenset((bool, str, type(None)))
_KEYS = CONSTANTS | {int}


class Words(NamedTuple):
    """What fills a template's blanks in one step."""

    integers: list[int]
    floats: list[float]
    tensors: list[Tensor]
    """The tensors on the device. Their addresses are among the integers."""
    addresses: list[int]

    def packed(self) -> bytes:
        """The floats count from the end, so that a reader need not know how many integers there are."""
        return array("q", self.integers).tobytes() + array("d", self.floats[::-1]).tobytes()


def is_a(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class of PyTorch's that is not worth importing if the script has not."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_partitioned(optimizer: Optimizer) -> bool:
    return is_a(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer")


class StateWalk:
    """It holds the script's tensors, so it must not outlive the hook that made it."""

    def __init__(self, device_type: str) -> None:
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        """In the order of their outlines, each before its children."""
        self._on_device: list[Tensor] = []
        self._integers: list[int] = []
        self._floats: list[float] = []
        self._is_on_device = getattr(Tensor, f"is_{device_type}").__get__
        self._indices: dict[int, int] = {}
        self._shards: dict[int, Tensor] = {}
        self._meshes: dict[int, Outline] = {}

    def module(self, module: nn.Module) -> Outline:
        """Its class, and its parameters, persistent buffers and children by name."""
        self.modules.append(module)
        kind, attributes = type(module), module.__dict__
        if "FSDP" in kind.__name__ and is_a(module, "torch.distributed.fsdp", "FSDPModule"):
            self._find_shards(module)
        parameters: Outline = ()
        buffers: Outline = ()
        children: Outline = ()
        if found := attributes["_parameters"]:
            parameters = tuple([(n, self._index(p)) for n, p in found.items() if p is not None])
        if found := attributes["_buffers"]:
            unsaved = attributes["_non_persistent_buffers_set"]
            buffers = tuple(
                [(n, self._index(b)) for n, b in found.items() if b is not None and n not in unsaved]
            )
        if found := attributes["_modules"]:
            children = tuple([(n, self.module(child)) for n, child in found.items() if child is not None])
        return kind, parameters, buffers, children

    def _find_shards(self, module: Any) -> None:
        """A module that FSDP has left gathered shows copies, which the optimizer does not update."""
        state = module._get_fsdp_state()
        groups = (
            state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        )
        for group in groups:
            for parameter in group.fsdp_params if group and not group.is_sharded else ():
                owner = parameter._module_info
                self._shards[id(getattr(owner.module, owner.param_name))] = parameter.sharded_param

    def optimizer(self, optimizer: Any) -> Outline:
        """Its class, its groups' parameters and settings, and its state."""
        groups = [
            (
                tuple(map(self._index, group["params"])),
                self.value({key: value for key, value in group.items() if key != "params"}),
            )
            for group in optimizer.param_groups
        ]
        state = (optimizer.optim if is_partitioned(optimizer) else optimizer).state
        value = self.value
        return type(optimizer), tuple(groups), tuple([(value(k), value(v)) for k, v in state.items()])

    def value(self, value: Any) -> Outline:
        kind = type(value)
        if kind in _PLAIN:
            return self._index(value)
        if isinstance(value, dict) and _KEYS.issuperset(map(type, value)):
            return "dict", tuple(value), tuple(map(self.value, value.values()))
        if kind in CONSTANTS:
            return "constant", value
        if isinstance(value, float):
            self._floats.append(value)
            return "float", len(self._floats) - 1
        if kind is int and -(2**63) <= value < 2**63:
            self._integers.append(value)
            return "integer", len(self._integers) - 1
        if kind is list or kind is tuple:
            return kind.__name__, tuple(map(self.value, value))
        if isinstance(value, Tensor):
            return self._index(value)
        return "missing", f"a value of type {kind.__name__}"

    def _index(self, tensor: Tensor) -> int:
        if self._shards:
            tensor = self._shards.get(id(tensor), tensor)
        index = self._indices.setdefault(id(tensor), count := len(self.tensors))
        if index == count:
            self.tensors.append(tensor)
        return index

    def layouts(self) -> tuple[Outline, ...]:
        """The layout of each tensor met so far."""
        return tuple(map(self._layout, self.tensors))

    def words(self) -> Words:
        addresses = list(map(Tensor.data_ptr, self._on_device))
        return Words(self._integers, self._floats, self._on_device, addresses)

    def _layout(self, tensor: Any) -> Outline:
        if type(tensor) not in _PLAIN:
            if is_a(tensor, "torch.distributed.tensor", "DTensor"):
                return (
                    "sharded",
                    self._layout(tensor._local_tensor),
                    tensor.shape,
                    *self._distribution(tensor._spec),
                )
            if nn.parameter.is_lazy(tensor) or torch._C._dispatch_keys(tensor).has(
                torch._C.DispatchKey.Python
            ):
                return "missing", f"a tensor of type {type(tensor).__name__}"
        try:
            address, shape, stride = tensor.data_ptr(), tensor.shape, tensor.stride()
        except RuntimeError:
            return "missing", "a sparse or nested tensor"
        if tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
            return "missing", "a quantized, conjugated or negated tensor"
        if address and self._is_on_device(tensor):
            self._on_device.append(tensor)
            self._integers.append(address)
            return "device", tensor.dtype, shape, stride, len(self._integers) - 1
        if (count := tensor.numel()) == 0:
            return "empty", tensor.dtype, shape
        if address and count == 1 and tensor.is_cpu:
            return "host", tensor.dtype, shape, self.value(tensor.item())
        return "missing", "a tensor that is not in GPU memory"

    def _distribution(self, spec: Any) -> Outline:
        """The placements, and the size of the mesh with this rank's place in it."""
        mesh = spec.mesh
        if id(mesh) not in self._meshes:
            self._meshes[id(mesh)] = tuple(mesh.shape), tuple(mesh.get_coordinate() or ())
        return spec.placements, *self._meshes[id(mesh)]
