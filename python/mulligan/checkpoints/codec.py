"""Typed records to JSON and back. A field that a record lacks takes its default, so fields can be added."""

import dataclasses
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

Record = TypeVar("Record")


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): encode(item) for key, item in value.items()}
    if isinstance(value, tuple | list | frozenset):
        return [encode(item) for item in value]
    if isinstance(value, bytes):
        return value.hex()
    return str(value) if isinstance(value, Path) else value


def decode(kind: type[Record], value: Any) -> Record:
    return typing.cast(Record, _decode(kind, value))


def _decode(kind: Any, value: Any) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if value is None:
        return None
    if origin in (types.UnionType, typing.Union):
        return _decode(parts[0], value)
    if origin in (dict, Mapping):
        return {parts[0](key): _decode(parts[1], item) for key, item in value.items()}
    if origin in (tuple, frozenset):
        return origin(_decode(parts[0], item) for item in value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return kind(**{name: _decode(hints[name], item) for name, item in value.items() if name in hints})
    if hasattr(kind, "_fields"):
        return kind(*map(_decode, typing.get_type_hints(kind).values(), value))
    if kind is bytes:
        return bytes.fromhex(value)
    return Path(value) if kind is Path else value
