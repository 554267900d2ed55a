"""Random values of every kind of message, made from the kinds' annotations."""

import enum
import types
import typing
from collections.abc import Mapping
from pathlib import Path

from mulligan.protocol import cluster_messages, points, routes, wire
from mulligan.user import messages

# Importing these two has registered all kinds.
KINDS = [kind for kind in wire.KINDS.values() if kind.__module__.startswith("mulligan")]
assert {cluster_messages.Hello, messages.Release} < set(KINDS)

_LEAVES = {
    int: [0, 1, -1, 300, 2**31, -(2**63), 2**64 - 1],
    float: [0.0, -1.5, 1e-300, float("inf")],
    bool: [False, True],
    str: ["", "auto", "naïve \U0001f600", "a\0b", "not UTF-8: \udcff"],
    bytes: [b"", b"\0", bytes(range(256))],
    Path: [Path("."), Path("/a b/ü"), Path("not UTF-8: \udcff")],
    range: [range(0), range(3, 9), range(9, 3, -2)],
    points.Block: [points.Block(0, 0), points.Block(2**64 - 1, 4096)],
    routes.Endpoint: [routes.Endpoint("", 0), routes.Endpoint("::1", 65535)],
    typing.Any: [None, 1, "not UTF-8: \udcff", [1.5, {"a": True}]],
    types.NoneType: [None],
}


def sample(kind, random):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    some = range(random.randrange(3))
    if kind in _LEAVES:
        return random.choice(_LEAVES[kind])
    if isinstance(kind, enum.EnumMeta):
        return random.choice(list(kind))
    if origin is typing.Literal:
        return random.choice(arguments)
    if origin in (typing.Union, types.UnionType):
        return sample(random.choice(arguments), random)
    if origin in (dict, Mapping):
        return {sample(arguments[0], random): sample(arguments[1], random) for _ in some}
    if origin in (list, frozenset) or ... in arguments:
        return origin(sample(arguments[0], random) for _ in some)
    if origin is tuple:
        return tuple(sample(each, random) for each in arguments)
    return kind(**{name: sample(hint, random) for name, hint in typing.get_type_hints(kind).items()})


def damaged(data, random):
    start = random.randrange(len(data))
    end = random.choice([start, start + 1, start + 1, start + 4, len(data)])
    return data[:start] + random.randbytes(random.choice([0, 1, 1, 4])) + data[end:]
