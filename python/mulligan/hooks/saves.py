"""Tells the agent of the files that safetensors replaces, because its renames bypass libc and the shim."""

import ctypes
import functools
import importlib.machinery
import os
import sys
from types import ModuleType
from typing import Any

_PACKAGE = "safetensors"


def _wrap(module: ModuleType) -> None:
    if (original := getattr(module, "serialize_file", None)) is None:
        return
    shim = ctypes.CDLL(None)

    @functools.wraps(original)
    def serialize_file(tensor_dict: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        request = shim.mulligan_begin_replace(os.fsencode(filename))
        try:
            return original(tensor_dict, filename, *args, **kwargs)
        finally:
            shim.mulligan_end_replace(request)

    vars(module)["serialize_file"] = serialize_file


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _wrap(module)


class _Finder:
    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name) if name == _PACKAGE else None
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            spec.loader = _Loader(spec.loader.name, spec.loader.path)
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == _PACKAGE:
            _wrap(module)
