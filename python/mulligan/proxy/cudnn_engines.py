"""Reads what cuDNN's heuristics chose as numbers, from which any later proxy can build the same plans."""

import array
import contextlib
from collections.abc import Iterator
from typing import Any

from mulligan._native import ffi, lib
from mulligan.protocol.channel import address_of
from mulligan.proxy.vendor import check


def _call(name: str, *words: int) -> None:
    check(lib.mg_call_math(getattr(lib, f"MG_FN_cudnnBackend{name}"), words))


def _get(descriptor: int, name: int, kind: int, wanted: int, elements: Any) -> int:
    count = ffi.new("int64_t *")
    _call("GetAttribute", descriptor, name, kind, wanted, address_of(count), address_of(elements))
    return int(count[0])


def _number(descriptor: int, name: int, kind: int) -> int:
    value = ffi.new("int64_t *")
    _get(descriptor, name, kind, 1, value)
    return int(value[0])


@contextlib.contextmanager
def _parts(descriptor: int, name: int, kind: int, most: int) -> Iterator[list[int]]:
    parts = ffi.new("uint64_t[]", most)
    try:
        for index in range(most):
            _call("CreateDescriptor", kind, address_of(parts + index))
        yield list(parts)[: most and _get(descriptor, name, lib.CUDNN_TYPE_BACKEND_DESCRIPTOR, most, parts)]
    finally:
        for part in filter(None, parts):
            _call("DestroyDescriptor", part)


def _describe(configuration: int) -> Iterator[int]:
    with _parts(
        configuration, lib.CUDNN_ATTR_ENGINECFG_ENGINE, lib.CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1
    ) as engines:
        yield _number(engines[0], lib.CUDNN_ATTR_ENGINE_GLOBAL_INDEX, lib.CUDNN_TYPE_INT64)
    name, kind = lib.CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, lib.CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR
    with _parts(configuration, name, kind, lib.CUDNN_KNOB_TYPE_COUNTS) as knobs:
        yield len(knobs)
        for knob in knobs:
            yield _number(knob, lib.CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, lib.CUDNN_TYPE_KNOB_TYPE)
            yield _number(knob, lib.CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, lib.CUDNN_TYPE_INT64)


def chosen(request: Any) -> bytes:
    """For each result, best first: its engine's index, its number of knobs, and their types and values."""
    heuristic = ffi.new("uint64_t *")
    check(lib.mg_kept_object(ffi.addressof(request.heuristic), request.record.device, heuristic))
    name = lib.CUDNN_ATTR_ENGINEHEUR_RESULTS
    count = _get(heuristic[0], name, lib.CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, ffi.NULL)
    with _parts(heuristic[0], name, lib.CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, count) as configurations:
        return array.array("q", [word for each in configurations for word in _describe(each)]).tobytes()
