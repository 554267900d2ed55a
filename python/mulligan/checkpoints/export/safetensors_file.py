"""Writes a state dict as safetensors, one tensor at a time. That library needs them all in memory at once."""

import json
from typing import Any, BinaryIO

from mulligan.checkpoints.export.tensors import LazyTensor
from mulligan.errors import MulliganError

_DTYPES = {
    "torch.bool": "BOOL",
    "torch.bfloat16": "BF16",
    "torch.complex64": "C64",
    **{f"torch.float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"torch.int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"torch.uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "torch.float8_e4m3fn": "F8_E4M3",
    "torch.float8_e4m3fnuz": "F8_E4M3FNUZ",
    "torch.float8_e5m2": "F8_E5M2",
    "torch.float8_e5m2fnuz": "F8_E5M2FNUZ",
}


def write(tensors: dict[str, LazyTensor], step: int, file: BinaryIO) -> None:
    """A tied weight is stored under each of its names, because `load_state_dict` wants them all."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # so that each is aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt", "step": str(step)}}
    end = 0
    for name, tensor in ordered:
        if (dtype := _DTYPES.get(str(tensor.dtype))) is None:
            raise MulliganError(f"safetensors cannot hold {name}, a {tensor.dtype}; choose another --format")
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for _, tensor in ordered:
        if tensor.nbytes:
            file.write(tensor.read_bytes().view(-1).numpy().data)
