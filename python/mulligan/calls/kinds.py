"""The kinds of entry in the call table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any


@dataclass(frozen=True)
class Queued:
    """Logged and not waited for. Both ends are generated from the vendor's declaration.

    Streams, communicators, reductions and cuBLAS handles are recognised by type. Every other pointer
    is a device address unless it is named here. Sizes are C expressions over the arguments.
    """

    name: str
    scalar: str = ""  # size of `alpha` and `beta`, which are in host or device memory by pointer mode
    result: str = ""  # size of `result`, likewise
    host_info: bool = False  # `info` is a host integer that only reports bad arguments
    bytes: str = "0"  # what `mulligan log` shows as the call's size
    balance: int = 0  # 1 for a send and -1 for a receive; any other NCCL call is a collective


@dataclass(frozen=True)
class Query:
    """A round trip outside the log. Pointers are results. Both ends are generated."""

    name: str
    cached: bool = True
    context: bool = False  # needs a context on the current device


@dataclass(frozen=True)
class Record:
    """A log record or query whose two ends are written by hand. Only its struct is generated."""

    name: str
    title: str  # what `mulligan log` calls it
    fields: str = ""
    # "c": work on a stream; "note": the dispatch loop's too; "python": the proxy's Python; "query": mailbox
    handler: str = "c"


@dataclass(frozen=True)
class MathCall:
    """A call of cuDNN, cuFFT, cuSOLVER or cuSPARSE. Both ends are generated from the vendor's declaration.

    Handles and descriptors are recognised by type, and so are sizes that the call returns. Every other
    pointer is a device address unless it is named here, with a C expression that counts its elements.
    """

    name: str
    host: Mapping[str, str] = field(default_factory=dict)  # read by the call
    results: Mapping[str, str] = field(default_factory=dict)
    scratch: Mapping[str, str] = field(default_factory=dict)  # host memory that only the library uses
    scalar: str = ""  # size of each alpha and beta


@dataclass(frozen=True)
class Create(MathCall):
    """Begins an object's recipe. An object with `set_stream` is a handle, which work is issued on."""

    destroy: str = ""
    set_stream: str = ""


class Describe(MathCall):
    """Added to the recipe of its first argument."""


class Setting(MathCall):
    """Repeated before each use of the handle that is its first argument."""


class Ask(MathCall):
    """A round trip, whose answer is remembered."""


class Work(MathCall):
    """Logged and not waited for."""


class ByHand(MathCall):
    """The shim's end is written by hand."""


def math_functions(calls: Sequence[MathCall]) -> list[str]:
    """In the order of their numbers in the log, which begin at 1."""
    creators = [call for call in calls if isinstance(call, Create)]
    names = [call.name for call in calls] + [n for call in creators for n in (call.destroy, call.set_stream)]
    return list(dict.fromkeys(filter(None, names)))


@dataclass(frozen=True)
class Table:
    queued: list[Queued] = field(default_factory=list)
    queries: list[Query] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    local: list[str] = field(default_factory=list)  # written by hand in the shim
    host_only: list[str] = field(default_factory=list)  # touch no device: the vendor's library answers
    probes: list[str] = field(default_factory=list)  # libraries look for a driver with these: they just fail
    proxy_only: list[str] = field(default_factory=list)  # what the proxy calls beyond the generated calls
    reasons: Mapping[str, str] = field(default_factory=dict)  # pattern of refused names -> why
    undeclared: list[str] = field(default_factory=list)  # refused, but not in the headers we read
    math: list[MathCall] = field(default_factory=list)

    def __add__(self, other: "Table") -> "Table":
        parts = [(getattr(self, each.name), getattr(other, each.name)) for each in fields(self)]
        joined: list[Any] = [
            ours | theirs if isinstance(ours, dict) else ours + theirs for ours, theirs in parts
        ]
        return Table(*joined)

    @property
    def generated(self) -> list[str]:
        return [call.name for call in self.queued] + [call.name for call in self.queries]

    @property
    def operations(self) -> list[Queued | Query | Record]:
        """In the order of their numbers in the log."""
        return [*self.records, *self.queued, *self.queries]
