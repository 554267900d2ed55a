"""Turns the device memory in a checkpoint into state dicts that plain PyTorch loads."""

import enum


class Format(str, enum.Enum):
    TORCH = "torch"
    SAFETENSORS = "safetensors"
    DCP = "dcp"
