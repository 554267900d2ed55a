"""`copy_` from one GPU to another, where PyTorch's kernel on the first writes the second's memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def are_peers(target: torch.Tensor, source: Any) -> bool:
    return (
        isinstance(source, torch.Tensor)
        and target.is_cuda
        and source.is_cuda
        and target.device != source.device
        and torch.cuda.can_device_access_peer(source.device, target.device)
    )


@contextlib.contextmanager
def copying(target: torch.Tensor, source: torch.Tensor) -> Iterator[int]:
    """Gives the device for the bracket."""
    with torch.cuda.device(source.device):
        yield source.get_device()
    # PyTorch made the target's stream wait for its kernel, but the numbers come later, with the close.
    torch.cuda.current_stream(target.device).wait_stream(torch.cuda.current_stream(source.device))
