"""Where tensors are in device memory."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

Range = tuple[int, int]
"""An address and a size."""


def local_part(value: Any) -> torch.Tensor | None:
    """The plain CUDA tensor that holds this rank's part of a value, if there is one."""
    tensor: torch.Tensor = getattr(value, "_local_tensor", value)
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return tensor if plain and tensor.is_cuda and tensor.layout == torch.strided else None


def storages(values: Iterable[Any]) -> Iterator[torch.UntypedStorage]:
    for value in values:
        if (tensor := local_part(value)) is not None:
            yield tensor.untyped_storage()


def read_allocator() -> tuple[list[Range], dict[int, int]]:
    """The allocator's segments, and the size of each live block by address."""
    segments, live = [], {}
    for segment in torch.cuda.memory_snapshot():  # type: ignore[no-untyped-call]
        segments.append((segment["address"], segment["total_size"]))
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                live[block["address"]] = block["requested_size"]
    return segments, live
