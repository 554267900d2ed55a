"""Copies from a rank's GPU to the host, either in the script's stream or in a separate one."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mulligan.host.memory import MIB

_STAGING_BYTES = 16 * MIB
_NON_BLOCKING = 1


class Device:
    """With no GPU it makes no CUDA call."""

    def __init__(self, gpu: torch.device | None) -> None:
        self.gpu = gpu
        if gpu is not None:
            # Now, because an allocation may wait for a device that will never finish.
            self._staging, self._fetch_buffer = _pinned(_STAGING_BYTES), _pinned(MIB)
            self._side = _new_stream(gpu)

    @property
    def uuid(self) -> str:
        return "" if self.gpu is None else f"GPU-{torch.cuda.get_device_properties(self.gpu).uuid}"

    def fetch(self, blocks: Sequence[Tensor]) -> list[bytes]:
        """For the main thread. If a block is on the GPU, this waits for all work on the current stream."""
        remote = [block for block in blocks if block.is_cuda]
        fetched: Iterator[Tensor] = iter(())
        if remote:
            sizes = [block.numel() for block in remote]
            if sum(sizes) > self._fetch_buffer.numel():
                self._fetch_buffer = _pinned(sum(sizes))
            buffer = self._fetch_buffer[: sum(sizes)]
            buffer.copy_(torch.cat(remote), non_blocking=True)
            torch.cuda.current_stream(self.gpu).record_event().synchronize()
            fetched = iter(torch.split(buffer, sizes))
        return [(next(fetched) if block.is_cuda else block).numpy().tobytes() for block in blocks]

    def read(self, blocks: Sequence[Tensor]) -> Iterator[memoryview]:
        """For the watchdog, while the script's streams may be stuck. A piece lasts until the next.

        It only copies: a kernel's first launch would wait for the device.
        """
        for block in blocks:
            for start in range(0, block.numel(), _STAGING_BYTES):
                piece = block[start : start + _STAGING_BYTES]
                if piece.is_cuda:
                    with torch.cuda.device(self.gpu), torch.cuda.stream(self._side):
                        piece = self._staging[: piece.numel()].copy_(piece, non_blocking=True)
                        self._side.synchronize()
                yield piece.numpy().data


def _pinned(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def _new_stream(gpu: torch.device) -> Any:
    """PyTorch takes streams from a small pool, so one of those may be the very stream that is stuck."""
    streams: Any = torch.cuda
    create, handle = getattr(ctypes.CDLL(None), "cudaStreamCreateWithFlags", None), ctypes.c_void_p()
    with torch.cuda.device(gpu):
        if create and create(ctypes.byref(handle), _NON_BLOCKING) == 0:
            return streams.ExternalStream(handle.value, gpu)
    return streams.Stream(gpu, priority=-1)  # the pool that is least used
