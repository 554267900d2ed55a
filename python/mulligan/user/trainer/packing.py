"""State as a pickle without its tensors, and those as blocks of bytes. docs/modes.md has the layout."""

import io
import json
import pickle
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_LENGTH_BYTES = 8
Buffer = bytes | bytearray | memoryview


@dataclass(frozen=True)
class Packed:
    skeleton: bytes
    blocks: Sequence[Tensor]
    """Flat views of the tensors' own memory, so they change when those do."""
    on_gpu: Sequence[bool]
    """Where each block belongs, even if it has been read from a file."""
    tensors: Sequence[Tensor] = ()
    """What the blocks are views of."""


def is_distributed(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and seldom used
    return isinstance(tensor, getattr(module, "DTensor", ()))


def block_of(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """The bytes of this rank's part, and the order in which its dimensions lie in them."""
    local = _local(tensor).detach()
    order = list(range(local.dim()))
    if not local.is_contiguous():
        order.sort(key=local.stride, reverse=True)
        local = local.permute(order).contiguous()
    return local.as_strided((local.numel(),), (1,)).view(torch.uint8), order


def pack(state: object, meshes: Sequence[object]) -> Packed:
    pickler = _Pickler(file := io.BytesIO(), meshes)
    pickler.dump(state)
    blocks = pickler.blocks
    return Packed(file.getvalue(), blocks, [block.is_cuda for block in blocks], pickler.tensors)


def unpack(packed: Packed, meshes: Sequence[Any], gpu: torch.device | None) -> Any:
    return _Unpickler(packed, meshes, gpu).load()


def encode(packed: Packed, contents: Iterable[Buffer]) -> Iterator[Buffer]:
    """`contents` are the blocks' bytes in order, in pieces of any size."""
    blocks = [[block.numel(), on_gpu] for block, on_gpu in zip(packed.blocks, packed.on_gpu, strict=True)]
    header = json.dumps({"skeleton": len(packed.skeleton), "blocks": blocks}).encode()
    yield len(header).to_bytes(_LENGTH_BYTES, "little") + header + packed.skeleton
    yield from contents


def decode(data: Tensor) -> Packed:
    """The blocks are views of `data`."""
    view = data.numpy().data
    start = _LENGTH_BYTES + int.from_bytes(view[:_LENGTH_BYTES], "little")
    header = json.loads(bytes(view[_LENGTH_BYTES:start]))
    end = start + header["skeleton"]
    blocks = torch.split(data[end:], [size for size, _ in header["blocks"]])
    return Packed(bytes(view[start:end]), blocks, [on_gpu for _, on_gpu in header["blocks"]])


def _local(tensor: Any) -> Tensor:
    local: Tensor = tensor._local_tensor if is_distributed(tensor) else tensor
    if local.layout != torch.strided or local.is_quantized or not (local.is_cpu or local.is_cuda):
        raise TypeError(f"Mulligan cannot save a tensor of type {local.type()} on {local.device}")
    return local


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, meshes: Sequence[object]) -> None:
        super().__init__(file, protocol=4)
        self.fast = True  # No memo, so that equal states give equal bytes whichever objects they share.
        self.blocks: list[Tensor] = []
        self.tensors: list[Tensor] = []
        self._meshes = meshes
        self._seen: dict[int, object] = {}

    def persistent_id(self, value: Any) -> object:
        if not isinstance(value, Tensor):
            return None
        if id(value) not in self._seen:
            block, order = block_of(value)
            dtype = str(value.dtype).removeprefix("torch.")
            shape = tuple(_local(value).shape)
            self._seen[id(value)] = len(self.blocks), dtype, shape, tuple(order), self._distribution(value)
            self.blocks.append(block)
            self.tensors.append(value)
        return self._seen[id(value)]

    def _distribution(self, tensor: Any) -> object:
        if not is_distributed(tensor):
            return None
        if tensor.device_mesh not in self._meshes:
            raise TypeError("Mulligan cannot save a DTensor on a mesh that no registered parameter is on")
        return self._meshes.index(tensor.device_mesh), tensor.placements, tuple(tensor.shape), tensor.stride()


class _Unpickler(pickle.Unpickler):
    def __init__(self, packed: Packed, meshes: Sequence[Any], gpu: torch.device | None) -> None:
        super().__init__(io.BytesIO(packed.skeleton))
        self._packed, self._meshes, self._gpu = packed, meshes, gpu
        self._made: dict[int, Tensor] = {}

    def persistent_load(self, description: Any) -> Tensor:
        index, dtype, shape, order, distribution = description
        if index not in self._made:
            device = (self._gpu or "cuda") if self._packed.on_gpu[index] else "cpu"
            tensor = torch.empty([shape[at] for at in order], dtype=getattr(torch, dtype), device=device)
            block_of(tensor)[0].copy_(self._packed.blocks[index])
            tensor = tensor.permute([order.index(at) for at in range(len(order))])
            if distribution:
                from torch.distributed.tensor import DTensor

                mesh, placements, whole, stride = distribution
                tensor = DTensor.from_local(
                    tensor, self._meshes[mesh], placements, shape=torch.Size(whole), stride=stride
                )
            self._made[index] = tensor
        return self._made[index]
