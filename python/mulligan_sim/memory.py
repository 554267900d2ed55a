"""A client's device memory, as the executor and the fabric see it."""

import mmap
import os
from collections.abc import Sequence

import torch


class Memory:
    def __init__(self, file: int) -> None:
        """Takes over `file`, the client's memory file."""
        self._bytes = mmap.mmap(file, 0)
        os.close(file)

    def flat(self, offset: int, size: int, dtype: torch.dtype) -> torch.Tensor:
        """The `size` bytes at `offset`, without a copy."""
        if not size:
            return torch.empty(0, dtype=dtype)
        return torch.frombuffer(self._bytes, dtype=dtype, count=size // dtype.itemsize, offset=offset)

    def strided(
        self, offset: int, size: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
    ) -> torch.Tensor:
        if not size:
            return torch.empty(tuple(shape), dtype=dtype)
        return self.flat(offset, size, dtype).as_strided(shape, strides)

    def spoil(self, offset: int, size: int) -> None:
        """Writes garbage, which is NaN in every floating-point format."""
        self._bytes[offset : offset + size] = b"\xff" * size
