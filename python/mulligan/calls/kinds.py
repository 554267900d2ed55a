"""The kinds of entry in the call table."""

from collections.abc import Mapping
from dataclasses import dataclass, field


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
    handler: str = "c"  # "c": the dispatch loop; "python": the proxy's Python; "query": the mailbox


@dataclass(frozen=True)
class Table:
    queued: list[Queued]
    queries: list[Query]
    records: list[Record]
    local: list[str]  # written by hand in the shim
    host_only: list[str]  # touch no device, so the vendor's own library answers in the trainer
    probes: list[str]  # libraries try these to look for a driver: they fail without a word
    proxy_only: list[str]  # what the proxy calls beyond the generated calls
    reasons: Mapping[str, str] = field(default_factory=dict)  # pattern of refused names -> why
    undeclared: list[str] = field(default_factory=list)  # refused, but not in the headers we read

    @property
    def generated(self) -> list[str]:
        return [call.name for call in self.queued] + [call.name for call in self.queries]

    @property
    def operations(self) -> list[Queued | Query | Record]:
        """In the order of their numbers in the log."""
        return [*self.records, *self.queued, *self.queries]
