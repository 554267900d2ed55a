"""Writes what `torch.save` would, one tensor at a time. That function needs them all in memory at once."""

import io
import pickle
import sys
from collections import OrderedDict
from typing import Any, BinaryIO, NamedTuple

import torch

from mulligan.checkpoints.export.tensors import LazyTensor


class _Storage(NamedTuple):
    key: str
    nbytes: int


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.tensors: list[LazyTensor] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, LazyTensor):
            return NotImplemented
        storage = _Storage(str(len(self.tensors)), value.nbytes)
        self.tensors.append(value)
        stride = torch.empty(value.shape, device="meta").stride()
        arguments: Any = storage, 0, value.shape, stride, False, OrderedDict(), value.dtype
        return torch._utils._rebuild_tensor_v3, arguments

    def persistent_id(self, value: Any) -> Any:
        is_storage = isinstance(value, _Storage)
        return ("storage", torch.UntypedStorage, value.key, "cpu", value.nbytes) if is_storage else None


def write(contents: dict[str, Any], file: BinaryIO) -> None:
    pickler = _Pickler(skeleton := io.BytesIO())
    pickler.dump(contents)
    archive: Any = torch._C.PyTorchFileWriter(file)
    try:
        for name, data in ("data.pkl", skeleton.getvalue()), ("byteorder", sys.byteorder.encode()):
            archive.write_record(name, data, len(data))
        for key, tensor in enumerate(pickler.tensors):
            archive.write_record(f"data/{key}", tensor.read().untyped_storage(), tensor.nbytes)
    finally:
        archive.write_end_of_file()  # or its destructor would, and abort the process if that fails
