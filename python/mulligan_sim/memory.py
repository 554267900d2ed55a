"""A client's device memory, as the executor and the fabric see it."""

import mmap
import os

import torch

_MOST_VIEWS = 20_000


class Memory:
    def __init__(self, file: int) -> None:
        """Takes over `file`, the client's memory file."""
        self._bytes = mmap.mmap(file, 0)
        os.close(file)
        self._views: dict[tuple[object, ...], torch.Tensor] = {}

    def flat(self, offset: int, size: int, dtype: torch.dtype) -> torch.Tensor:
        """The `size` bytes at `offset`, without a copy."""
        if not size:
            return torch.empty(0, dtype=dtype)
        return torch.frombuffer(self._bytes, dtype=dtype, count=size // dtype.itemsize, offset=offset)

    def strided(
        self, offset: int, size: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> torch.Tensor:
        """Each step asks for the same views, so they are kept: do not change one's shape."""
        if not size:
            return torch.empty(shape, dtype=dtype)
        key = (offset, dtype, shape, strides)
        view = self._views.get(key)
        if view is None:
            if len(self._views) >= _MOST_VIEWS:
                self._views.clear()
            view = self._views[key] = self.flat(offset, size, dtype).as_strided(shape, strides)
        return view

    def read(self, offset: int, size: int) -> bytes:
        return self._bytes[offset : offset + size]

    def write(self, offset: int, data: bytes) -> None:
        self._bytes[offset : offset + len(data)] = data

    def spoil(self, offset: int, size: int) -> None:
        """Writes garbage, which is NaN in every floating-point format."""
        self.write(offset, b"\xff" * size)


class Staging(Memory):
    """Holds one operation's bytes for a rank of another machine. It takes pages only as they are written."""

    def __init__(self, size: int) -> None:
        self._bytes = mmap.mmap(-1, size or 1, mmap.MAP_PRIVATE)
        self._views = {}
