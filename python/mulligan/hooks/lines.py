"""Describes a read-back to the shim: what its bytes mean, and which line of the script makes it."""

import functools
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from mulligan.hooks.shim import ffi, lib

Function = TypeVar("Function", bound=Callable[..., Any])
_LIBRARIES = f"{Path(torch.__file__).parent}/", str(Path(__file__).parents[1])
FLOATS = {
    torch.float16: lib.MG_FLOAT16,
    torch.bfloat16: lib.MG_BFLOAT16,
    torch.float32: lib.MG_FLOAT32,
    torch.float64: lib.MG_FLOAT64,
}


def uncompiled(function: Function) -> Function:
    """Dynamo would compile it as a frame of the script's. Unlike `untraced`, this adds nothing to a call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@functools.lru_cache(maxsize=4096)
def _place(file: str, number: int) -> dict[str, int]:
    text = f"{file}:{number}".encode(errors="backslashreplace")
    # Nodes may have the script in different folders.
    key = zlib.crc32(text.rpartition(b"/")[2]) % lib.MG_LINE_KEYS
    return {"line_at": lib.mulligan_add_template(text, len(text)), "line_bytes": len(text), "line_key": key}


def reading(meaning: int, **traits: bool) -> Any:
    """An `mg_reading`, at the innermost line that is not PyTorch's."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    place = _place(frame.f_code.co_filename, frame.f_lineno or 0)
    return ffi.new("mg_reading *", {"meaning": meaning, **place, **traits})


def read(described: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Whatever the function downloads is as described, unless a caller has described it already."""
    if not lib.mulligan_begin_reading(described):
        return function(*args, **kwargs)
    try:
        return function(*args, **kwargs)
    finally:
        lib.mulligan_end_reading()


def extent(tensor: torch.Tensor) -> int:
    """In elements, from its first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def download(tensor: torch.Tensor, most_bytes: int, meaning: int, **traits: bool) -> bool:
    """For the proxy's eyes only. Nothing waits for it."""
    size = extent(tensor) * tensor.itemsize
    if not (tensor.is_cuda and tensor.numel() and size <= most_bytes):
        return False
    described = reading(meaning, is_hidden=True, **traits)
    stream = torch._C._cuda_getCurrentRawStream(tensor.get_device())
    return bool(lib.mulligan_download(described, tensor.data_ptr(), size, stream))
