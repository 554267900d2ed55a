"""Writes a checkpoint with the planner and writer of `torch.distributed.checkpoint`, a file at a time."""

import functools
import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType
from torch.utils._pytree import tree_map_only

from mulligan.checkpoints.export.tensors import LazyTensor

_FILE_BYTES = 256 << 20  # PyTorch's writer keeps a file's tensors until it has closed it
_CHUNK_BYTES = 8 << 20  # a rank that loads part of a chunk reads all of it


@dataclass
class _Whole:
    """It is stored as one value, so a reader need not know what is in it."""

    value: Any


def _chunks(item: WriteItem) -> Iterator[WriteItem]:
    """A large tensor is cut along its first dimension, as FSDP shards it."""
    data, size = item.tensor_data, item.tensor_storage_size() or 0
    if data is None or size <= _CHUNK_BYTES:
        yield item
        return
    length, *others = data.size
    rows = max(length * _CHUNK_BYTES // size, 1)
    for start in range(0, length, rows):
        offsets = torch.Size([start] + [0] * len(others))
        chunk = ChunkStorageMetadata(offsets, torch.Size([min(rows, length - start), *others]))
        index = MetadataIndex(item.index.fqn, offsets)
        yield replace(item, index=index, type=WriteItemType.SHARD, tensor_data=replace(data, chunk=chunk))


class _Planner(DefaultSavePlanner):
    """It plans with tensors that have no memory, and reads each when its turn comes."""

    def __init__(self, contents: dict[str, Any]) -> None:
        super().__init__()
        self._tensors: dict[torch.Tensor, LazyTensor] = {}
        self._read = functools.lru_cache(maxsize=1)(LazyTensor.read)
        self.set_up_planner(tree_map_only(LazyTensor, self._placeholder, contents), is_coordinator=True)

    def _placeholder(self, tensor: LazyTensor) -> torch.Tensor:
        placeholder = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        self._tensors[placeholder] = tensor
        return placeholder

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        value = self.state_dict[write_item.index.fqn]
        if isinstance(value, _Whole):
            value = tree_map_only(LazyTensor, LazyTensor.read, value.value)
        value = tree_map_only(torch.Tensor, self._real, value)
        if write_item.type == WriteItemType.SHARD and write_item.tensor_data:
            chunk = write_item.tensor_data.chunk
            value = value.narrow(0, chunk.offsets[0], chunk.sizes[0]).clone()
        data: torch.Tensor | io.BytesIO = self.transform_object(write_item, value)
        return data

    def _real(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._read(self._tensors[tensor]) if tensor.is_meta else tensor


def _files(items: list[WriteItem]) -> list[SavePlan]:
    plans, size = [SavePlan([])], 0
    for item in items:
        if size >= _FILE_BYTES:
            plans, size = [*plans, SavePlan([])], 0
        plans[-1].items.append(item)
        if data := item.tensor_data:
            size += data.chunk.sizes.numel() * data.properties.dtype.itemsize
    return plans


def write(contents: dict[str, Any], folder: Path) -> None:
    planner = _Planner(
        contents | {"random": _Whole(contents["random"])} if "random" in contents else contents
    )
    plan = planner.create_local_plan()
    plan = replace(plan, items=[chunk for item in plan.items for chunk in _chunks(item)])
    [plan], metadata = planner.create_global_plan([plan])
    writer = FileSystemWriter(folder, per_thread_copy_ahead=0)  # which would start CUDA
    writer.set_up_storage_writer(True)
    writer.prepare_local_plan(plan)
    plans = writer.prepare_global_plan(_files(plan.items))
    writer.finish(metadata, [writer.write_data(each, planner).wait() for each in plans])
