"""The preloaded shim, bound by its ABI. proxy/shim/hooks.h describes the functions."""

from typing import Any

from mulligan._shim import ffi as _ffi

ffi: Any = _ffi
lib: Any = ffi.dlopen(None)
