"""Random values of every kind that goes between nodes, made from the kinds' annotations."""

import dataclasses
import types
import typing
from collections.abc import Mapping
from pathlib import Path

from mulligan.job.faults import Fault
from mulligan.job.settings import Settings
from mulligan.protocol import messages, points


def _is_record(kind):
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


KINDS = [Fault, Settings] + [
    kind
    for module in (messages, points)
    for kind in vars(module).values()
    if isinstance(kind, type) and kind.__module__ == module.__name__ and _is_record(kind)
    if kind not in (messages.Load, messages.Start)
]

_LEAVES = {
    int: [0, 1, -1, 300, 2**31, -(2**63), 2**64 - 1],
    float: [0.0, -1.5, 1e-300, float("inf")],
    bool: [False, True],
    str: ["", "auto", "naïve \U0001f600", "a\0b", "not UTF-8: \udcff"],
    bytes: [b"", b"\0", bytes(range(256))],
    Path: [Path("."), Path("/a b/ü"), Path("not UTF-8: \udcff")],
    range: [range(0), range(3, 9), range(9, 3, -2)],
    points.Block: [points.Block(0, 0), points.Block(2**64 - 1, 4096)],
    types.NoneType: [None],
}


def sample(kind, random):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    some = range(random.randrange(3))
    if kind in _LEAVES:
        return random.choice(_LEAVES[kind])
    if origin is typing.Literal:
        return random.choice(arguments)
    if origin in (typing.Union, types.UnionType):
        return sample(random.choice(arguments), random)
    if origin is Mapping:
        return {sample(arguments[0], random): sample(arguments[1], random) for _ in some}
    if origin is frozenset or ... in arguments:
        return origin(sample(arguments[0], random) for _ in some)
    if origin is tuple:
        return tuple(sample(each, random) for each in arguments)
    return kind(**{name: sample(hint, random) for name, hint in typing.get_type_hints(kind).items()})


def damaged(data, random):
    start = random.randrange(len(data))
    end = random.choice([start, start + 1, start + 1, start + 4, len(data)])
    return data[:start] + random.randbytes(random.choice([0, 1, 1, 4])) + data[end:]
