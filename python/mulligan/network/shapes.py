"""For each type in a message, the plain type that stands for it on the wire, and the ways there and back."""

import dataclasses
import enum
import functools
import itertools
import json
import operator
import os
import struct
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec

from mulligan.points import Block, unpack_blocks


@dataclasses.dataclass(frozen=True, slots=True)
class Packed:
    """Any message, encoded. It can be sent to many links, or be a field of another message."""

    data: bytes = dataclasses.field(repr=False)


def _same(value: Any) -> Any:
    return value


class Shape(NamedTuple):
    plain: Any
    """A type that msgspec checks as it decodes."""
    flatten: Callable[[Any], Any] = _same
    restore: Callable[[Any], Any] = _same

    @property
    def is_plain(self) -> bool:
        return self.flatten is _same and self.restore is _same


def encode_text(text: str) -> bytes:
    """Names of files and variables may hold lone surrogates, which MessagePack's strings cannot."""
    return text.encode("utf-8", "surrogatepass")


def decode_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _pack_blocks(blocks: tuple[Block, ...]) -> bytes:
    packed: bytes | None = getattr(blocks, "packed", None)
    return packed or struct.pack(f"{2 * len(blocks)}Q", *itertools.chain.from_iterable(blocks))


_JSON = Shape(bytes, lambda value: json.dumps(value).encode(), json.loads)
_SPECIAL: dict[Any, Shape] = {
    **{kind: Shape(kind) for kind in (int, float, bool, bytes, types.NoneType)},
    str: Shape(bytes, encode_text, decode_text),
    Path: Shape(bytes, os.fsencode, lambda data: Path(os.fsdecode(data))),
    range: Shape(tuple[int, int, int], operator.attrgetter("start", "stop", "step"), lambda at: range(*at)),
    Packed: Shape(bytes, operator.attrgetter("data"), Packed),
    tuple[Block, ...]: Shape(bytes, _pack_blocks, lambda data: unpack_blocks(data) if data else ()),
    Any: _JSON,
    Mapping[str, Any]: _JSON._replace(
        flatten=lambda value: _JSON.flatten(dict(value)), restore=lambda data: {**json.loads(data)}
    ),
}


@functools.cache
def shape_of(kind: Any) -> Shape:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind in _SPECIAL:
        return _SPECIAL[kind]
    if origin is Literal or isinstance(kind, enum.EnumMeta):
        return Shape(kind)
    if isinstance(kind, typing.NewType):
        return shape_of(kind.__supertype__)
    if origin in (typing.Union, types.UnionType):
        return _union(arguments)
    if origin in (dict, Mapping):
        return _mapping(*map(shape_of, arguments))
    if origin in (list, set, frozenset):
        return _collection(origin, shape_of(arguments[0]))
    if origin is Sequence or (origin is tuple and arguments[-1] is ...):
        return _collection(tuple, shape_of(arguments[0]))
    if origin is tuple:
        return _row(arguments)
    if dataclasses.is_dataclass(kind):
        return _record(kind, [field.name for field in dataclasses.fields(kind)])
    if hasattr(kind, "_fields"):
        return _record(kind, kind._fields)
    raise TypeError(f"a message cannot hold {kind!r}")


def _generic(origin: Any, *arguments: Any) -> Any:
    return origin[arguments]


def _row(kinds: Sequence[Any]) -> Shape:
    shapes = [shape_of(kind) for kind in kinds]
    plain = _generic(tuple, *(shape.plain for shape in shapes))
    if all(shape.is_plain for shape in shapes):
        return Shape(plain)

    def converter(functions: list[Callable[[Any], Any]]) -> Callable[[Any], Any]:
        needed = [(index, function) for index, function in enumerate(functions) if function is not _same]

        def convert(row: Any) -> tuple[Any, ...]:
            values = list(row)
            for index, function in needed:
                values[index] = function(values[index])
            return tuple(values)

        return convert

    return Shape(plain, converter([s.flatten for s in shapes]), converter([s.restore for s in shapes]))


def _record(kind: Any, names: Sequence[str]) -> Shape:
    hints = typing.get_type_hints(kind)
    plain, flatten, restore = _row([hints[name] for name in names])
    values: Callable[[Any], Any] = (
        operator.attrgetter(*names) if len(names) > 1 else lambda value: [getattr(value, n) for n in names]
    )
    return Shape(plain, lambda value: flatten(values(value)), lambda row: kind(*restore(row)))


def _collection(origin: Any, item: Shape) -> Shape:
    plain = _generic(tuple, item.plain, ...)
    if item.is_plain:
        return Shape(plain, _same, _same if origin is tuple else origin)
    return Shape(
        plain, lambda items: list(map(item.flatten, items)), lambda items: origin(map(item.restore, items))
    )


def _mapping(key: Shape, value: Shape) -> Shape:
    return Shape(
        _generic(list, _generic(tuple, key.plain, value.plain)),
        lambda mapping: [(key.flatten(k), value.flatten(v)) for k, v in mapping.items()],
        lambda pairs: {key.restore(k): value.restore(v) for k, v in pairs},
    )


def _union(kinds: Sequence[Any]) -> Shape:
    others = [kind for kind in kinds if kind is not types.NoneType]
    if all(shape_of(kind).is_plain and typing.get_origin(kind) is not tuple for kind in others):
        return Shape(functools.reduce(operator.or_, kinds))
    plain, flatten, restore = shape = shape_of(others[0]) if len(others) == 1 else _choice(others)
    if len(others) == len(kinds):
        return shape
    if shape.is_plain:
        return Shape(plain | None)
    return Shape(
        plain | None,
        lambda value: None if value is None else flatten(value),
        lambda value: None if value is None else restore(value),
    )


def _choice(kinds: Sequence[Any]) -> Shape:
    """Which of the types a value has, and then the value."""
    # To the cache, A | B is B | A, and another process may have met either first.
    kinds = sorted(kinds, key=repr)
    shapes = [shape_of(kind) for kind in kinds]
    decoders = [msgspec.msgpack.Decoder(shape.plain) for shape in shapes]

    def flatten(value: Any) -> tuple[int, Any]:
        fitting = [index for index, kind in enumerate(kinds) if _fits(value, kind)]
        if not fitting:
            raise TypeError(f"a {type(value).__name__} is none of {kinds}")
        index = next((index for index in fitting if kinds[index] is type(value)), fitting[0])
        return index, shapes[index].flatten(value)

    def restore(choice: tuple[int, msgspec.Raw]) -> Any:
        index, data = choice
        return shapes[index].restore(decoders[index].decode(data))

    return Shape(tuple[typing.Annotated[int, msgspec.Meta(ge=0)], msgspec.Raw], flatten, restore)


def _fits(value: Any, kind: Any) -> bool:
    origin = typing.get_origin(kind) or kind
    if origin is Literal:
        return value in typing.get_args(kind)
    return isinstance(value, (int, float) if origin is float else origin)
