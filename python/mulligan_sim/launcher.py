"""The trainer's way to the device: launches of the kernels that `simulator/brackets.c` knows by name."""

import ctypes
import functools
import os
import struct
import threading
import warnings
from typing import Any

_PART = struct.Struct("<II")
_SIZES = (256, 512, 1024, 4096)
_KERNELS = {"sim_open": 8, "sim_part": _SIZES[-1], "sim_mark": _SIZES[-1]}
_KERNELS |= {f"sim_close_{size}": size for size in _SIZES}
_PTX = ".version 8.0\n.target sm_80\n.address_size 64\n" + "".join(
    f".visible .entry {name}(.param .align 8 .b8 argument[{size}]) {{ ret; }}\n"
    for name, size in _KERNELS.items()
)


@functools.cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _check(error: int) -> None:
    """Raises what PyTorch would have, had its own launch seen the error first."""
    if error:
        import torch

        text = ctypes.c_char_p()
        _driver().cuGetErrorString(error, ctypes.byref(text))
        exception = torch.AcceleratorError(f"CUDA error: {(text.value or b'unknown error').decode()}")
        exception.error_code = error  # type: ignore[attr-defined]
        raise exception


@functools.cache
def _functions(_device: int) -> dict[str, ctypes.c_void_p]:
    """Called with that device current."""
    module = ctypes.c_void_p()
    _check(_driver().cuModuleLoadData(ctypes.byref(module), _PTX.encode()))
    functions = {name: ctypes.c_void_p() for name in _KERNELS}
    for name, function in functions.items():
        _check(_driver().cuModuleGetFunction(ctypes.byref(function), module, name.encode()))
    return functions


def _wait_first(kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    if not all(map(torch.is_tensor, args[:2])):  # a wrapped number arrives as a plain one
        args = args[0], torch.tensor(args[1], dtype=args[0].dtype, device="cpu"), *args[2:]
    on_device = [tensor for tensor in args[:2] if tensor.is_cuda]
    non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
    if len(on_device) == 1 and not non_blocking:
        torch.cuda.current_stream(on_device[0].device).synchronize()
    return kernel.call_boxed(keys, *args, **kwargs)


@functools.cache
def _free_the_gil_in_waits() -> object:
    """PyTorch lets other threads run while `item()` or a blocking copy waits, and a wrapped kernel does not.

    So these wait for their stream first. Behind a proxy that would be one more round trip, so it is only
    for a process that has the device itself. The result must be kept.
    """
    if "MULLIGAN_SIM_MACHINE" not in os.environ:
        return None
    import torch

    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that kernels are being overridden
        for operator in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.copy_.default):
            waiting = functools.partial(_wait_first, torch.library.get_kernel(operator, "CUDA"))
            library.impl(operator, waiting, "CUDA", with_keyset=True, allow_override=True)
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(_wait_first.__code__, frames._FrameExecStrategy(skip, skip))
    return library


class Launcher:
    """Launches on one stream. Hold `lock` meanwhile: a bracket takes in every thread's calls."""

    def __init__(self, device: int, stream: int) -> None:
        _free_the_gil_in_waits()
        self.lock = threading.RLock()
        self._device = device
        self._stream = ctypes.c_void_p(stream)
        self._arguments = (ctypes.c_char_p * 1)()

    def _launch(self, kernel: str, argument: bytes) -> None:
        self._arguments[0] = argument.ljust(_KERNELS[kernel], b"\0")
        function = _functions(self._device)[kernel]
        _check(_driver().cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, self._stream, self._arguments, None))

    def mark(self, spans: bytes) -> None:
        """Of addresses and sizes."""
        for start in range(0, len(spans), _SIZES[-1]):
            self._launch("sim_mark", spans[start : start + _SIZES[-1]])

    def open(self, undoable: bool) -> None:
        self._launch("sim_open", b"\1" if undoable else b"")

    def close(self, message: bytes) -> None:
        """An empty message closes the bracket with nothing to compute."""
        offset, room = 0, _SIZES[-1] - _PART.size
        while len(message) - offset > room:
            self._launch("sim_part", _PART.pack(offset, room) + message[offset : offset + room])
            offset += room
        last = _PART.pack(offset, len(message) - offset) + message[offset:]
        self._launch(f"sim_close_{next(size for size in _SIZES if size >= len(last))}", last)
