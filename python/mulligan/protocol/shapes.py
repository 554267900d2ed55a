"""For each type in a message, the plain type that stands for it on the wire, and the ways there and back.

The ways are Python expressions, compiled into one function for each record, as `dataclasses` does.
A closure for each field would take the coordinator twice as long.
"""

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

from mulligan.protocol.points import Block, unpack_blocks


@dataclasses.dataclass(frozen=True, slots=True)
class Packed:
    """Any message, encoded. It can be sent to many links, or be a field of another message."""

    data: bytes = dataclasses.field(repr=False)


_COMMON_VALUES = 64  # that are remembered of each type
_ITSELF = "$"
_SCOPE: dict[str, Any] = {}
"""The globals of the expressions."""


class Shape(NamedTuple):
    plain: Any
    """A type that msgspec checks as it decodes."""
    flatten: str = _ITSELF
    """An expression, in which $ stands for the name of the value."""
    restore: str = _ITSELF

    @property
    def is_plain(self) -> bool:
        return self.flatten == self.restore == _ITSELF


def compiled(expression: str) -> Callable[[Any], Any]:
    function: Callable[[Any], Any] = _SCOPE.get(expression.removesuffix("($)")) or eval(
        f"lambda value: {_of(expression, 'value')}", _SCOPE
    )
    return function


def _of(expression: str, name: str) -> str:
    return expression.replace(_ITSELF, name)


def _calling(function: Callable[..., Any], arguments: str = _ITSELF) -> str:
    _SCOPE[name := f"f{len(_SCOPE)}"] = function
    return f"{name}({arguments})"


def _defining(*lines: str) -> str:
    made: dict[str, Any] = {}
    exec("\n    ".join(("def function(value):", *lines)), _SCOPE, made)
    return _calling(made["function"])


def _pack_blocks(blocks: tuple[Block, ...]) -> bytes:
    packed: bytes | None = getattr(blocks, "packed", None)
    return packed or struct.pack(f"{2 * len(blocks)}Q", *itertools.chain.from_iterable(blocks))


_SCALARS = int, float, bool, bytes, types.NoneType
_TO_JSON = _calling(json.dumps, "$") + ".encode()"
_SPECIAL: dict[Any, Shape] = {
    **{kind: Shape(kind) for kind in _SCALARS},
    # Names of files and variables may hold lone surrogates, which MessagePack's strings cannot.
    str: Shape(bytes, "$.encode('utf-8', 'surrogatepass')", "$.decode('utf-8', 'surrogatepass')"),
    Path: Shape(bytes, _calling(os.fsencode), _calling(Path, _calling(os.fsdecode))),
    range: Shape(tuple[int, int, int], "($.start, $.stop, $.step)", "range(*$)"),
    Packed: Shape(bytes, "$.data", _calling(Packed)),
    tuple[Block, ...]: Shape(
        bytes, f"({_calling(_pack_blocks)} if $ else b'')", f"({_calling(unpack_blocks)} if $ else ())"
    ),
    Any: Shape(bytes, _TO_JSON, _calling(json.loads)),
    Mapping[str, Any]: Shape(bytes, _of(_TO_JSON, "dict($)"), f"{{**{_calling(json.loads)}}}"),
}


@functools.cache
def shape_of(kind: Any) -> Shape:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind in _SPECIAL:
        return _SPECIAL[kind]
    if origin is Literal or isinstance(kind, enum.EnumMeta):
        return Shape(kind)
    if origin is typing.Annotated:
        return _common(shape_of(arguments[0]))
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


def _row(kinds: Sequence[Any], record: Any = None, source: str = _ITSELF) -> Shape:
    """A tuple, or a record whose fields `source` lists."""
    shapes, names = [shape_of(kind) for kind in kinds], [f"v{index}" for index in range(len(kinds))]
    plain, unpack = _generic(tuple, *(shape.plain for shape in shapes)), f"[{', '.join(names)}] = "
    if all(shape.is_plain for shape in shapes):
        return Shape(plain, source, _calling(record, "*$") if record else _ITSELF)
    flat = "".join(f"{_of(shape.flatten, name)}," for shape, name in zip(shapes, names, strict=True))
    whole = "".join(f"{_of(shape.restore, name)}," for shape, name in zip(shapes, names, strict=True))
    return Shape(
        plain,
        _defining(unpack + _of(source, "value"), f"return ({flat})"),
        _defining(unpack + "value", f"return {_calling(record, whole) if record else whole}"),
    )


def _record(kind: Any, names: Sequence[str]) -> Shape:
    hints = typing.get_type_hints(kind, include_extras=True)
    kinds = [hints[name] for name in names]
    if issubclass(kind, tuple) and all(shape_of(each) == Shape(each) for each in kinds):
        return Shape(kind)  # msgspec makes these itself
    return _row(kinds, kind, f"({''.join(f'$.{name},' for name in names)})")


def _common(shape: Shape) -> Shape:
    decode, restore = msgspec.msgpack.Decoder(shape.plain).decode, compiled(shape.restore)
    once = functools.lru_cache(_COMMON_VALUES)(lambda data: restore(decode(data)))
    return Shape(msgspec.Raw, shape.flatten, _calling(once, "bytes($)"))


def _collection(origin: Any, item: Shape) -> Shape:
    plain, name = _generic(tuple, item.plain, ...), origin.__name__
    if item.is_plain:
        return Shape(plain, _ITSELF, _ITSELF if origin is tuple else f"{name}($)")
    return Shape(
        plain,
        f"([{_of(item.flatten, '$_')} for $_ in $] if $ else ())",
        f"{name}([{_of(item.restore, '$_')} for $_ in $] if $ else ())",
    )


def _mapping(key: Shape, value: Shape) -> Shape:
    plain = _generic(list, _generic(tuple, key.plain, value.plain))
    if key.is_plain and value.is_plain:
        return Shape(plain, "[*$.items()]", "dict($)")
    return Shape(
        plain,
        f"[({_of(key.flatten, '$_k')}, {_of(value.flatten, '$_v')}) for $_k, $_v in $.items()]",
        f"{{{_of(key.restore, '$_k')}: {_of(value.restore, '$_v')} for $_k, $_v in $}}",
    )


def _union(kinds: Sequence[Any]) -> Shape:
    if all(kind in _SCALARS for kind in kinds):
        return Shape(functools.reduce(operator.or_, kinds))
    others = [kind for kind in kinds if kind is not types.NoneType]
    plain, *ways = shape = shape_of(others[0]) if len(others) == 1 else _choice(others)
    if len(others) == len(kinds):
        return shape
    return Shape(
        plain | None, *(way if way == _ITSELF else f"(None if $ is None else {way})" for way in ways)
    )


def _choice(kinds: Sequence[Any]) -> Shape:
    """Which of the types a value has, and then the value."""
    # To the cache, A | B is B | A, and another process may have met either first.
    kinds = sorted(kinds, key=repr)
    shapes = [shape_of(kind) for kind in kinds]
    decoders = [msgspec.msgpack.Decoder(shape.plain).decode for shape in shapes]
    flatteners, restorers = [compiled(s.flatten) for s in shapes], [compiled(s.restore) for s in shapes]
    exact = {kind: index for index, kind in enumerate(kinds)}

    def flatten(value: Any) -> tuple[int, Any]:
        if (index := exact.get(type(value))) is None:
            index = next((index for index, kind in enumerate(kinds) if _fits(value, kind)), None)
        if index is None:
            raise TypeError(f"a {type(value).__name__} is none of {kinds}")
        return index, flatteners[index](value)

    def restore(choice: tuple[int, msgspec.Raw]) -> Any:
        index, data = choice
        return restorers[index](decoders[index](data))

    plain = tuple[typing.Annotated[int, msgspec.Meta(ge=0)], msgspec.Raw]
    return Shape(plain, _calling(flatten), _calling(restore))


def _fits(value: Any, kind: Any) -> bool:
    origin = typing.get_origin(kind) or kind
    if origin is Literal:
        return value in typing.get_args(kind)
    return isinstance(value, (int, float) if origin is float else origin)
