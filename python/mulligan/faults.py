"""The kinds of fault, and the notation to inject one: `KIND[:rank=R][,step=S][,phase=P | ,call=K]`."""

import difflib
import enum
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from mulligan.errors import UsageError, say


class FaultKind(str, enum.Enum):
    """What a rank can fail of, by its name in the journal. A proxy or an agent reports it in a `Failed`.

    The most telling comes first: a dead proxy also shows as a network error or a hang on the other ranks.
    """

    DAMAGE = "damage"
    """To the log."""
    LOST = "lost"
    """NVML can no longer reach the GPU."""
    KILL = "kill"
    """The proxy has died."""
    STICKY = "sticky"
    """A CUDA error has broken the context."""
    HANG = "hang"
    NCCL = "nccl"
    DRIVER = "driver"
    """A new proxy got no context."""

    def __str__(self) -> str:
        return self.value

    @property
    def loses_context(self) -> bool:
        """The rank needs a new proxy, even if a recovery has begun since. Other kinds need only a replay."""
        return self in (FaultKind.LOST, FaultKind.KILL, FaultKind.STICKY, FaultKind.DRIVER)

    @property
    def may_hit_neighbours(self) -> bool:
        """What has caused it may also have broken the other contexts on the GPU."""
        return self in (FaultKind.LOST, FaultKind.STICKY, FaultKind.DRIVER)

    @property
    def counts_against_gpu(self) -> bool:
        return self in (FaultKind.STICKY, FaultKind.DRIVER)


Corruption = Literal["bitflip", "glitch", "nan"]
FaultName = FaultKind | Literal[Corruption, "trainer", "node", "unproven"]
"""All that the journal can give as a `fault`. The coordinator finds the others by itself."""

# What can be injected, as users write it. proxy/fault_injection.py causes each, or has the agent cause it
# (`lost` and `trainer`). It is then found like a real one.
CORRUPTIONS = get_args(Corruption)
SILENT = (*CORRUPTIONS, "slow")
KINDS = ("sticky", "kill", "hang", "nccl", "lost", "trainer", *SILENT)
OUTSIDE_STEPS = ("recovery", "validation")
PHASES = ("forward", "backward", "collective", "optimizer", *OUTSIDE_STEPS)
_FIELDS = ("rank", "step", "phase", "call")
_LARGEST = 2**31 - 1  # The numbers end up in C integers.


@dataclass(frozen=True)
class Fault:
    """The kind of fault, and where and when to inject it. It is injected once.

    No rank means rank 0. A phase without a step means that phase's next occurrence, a call without a step
    counts from the start of the job, and with none of the three the fault is injected now.
    """

    kind: str
    rank: int | None = None
    step: int | None = None
    phase: str | None = None
    call: int | None = None

    def __str__(self) -> str:
        fields = ",".join(f"{name}={value}" for name in _FIELDS if (value := getattr(self, name)) is not None)
        return f"{self.kind}:{fields}" if fields else self.kind


def parse(text: str) -> Fault:
    """Read a fault as the user writes it, or raise UsageError."""
    try:
        return _parse(text.lower())
    except ValueError as error:
        raise UsageError(f"bad fault {text!r}: {error}") from None


def _parse(text: str) -> Fault:
    kind, *items = (part.strip() for part in text.replace(":", ",", 1).split(","))
    _check_word("kind", kind, KINDS)

    fields: dict[str, str] = {}
    for item in items:
        name, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise ValueError(f"expected NAME=VALUE, as in {kind}:rank=1,step=5, but found {item!r}")
        _check_word("field", name, _FIELDS)
        if name in fields:
            raise ValueError(f"{name} is given twice")
        fields[name] = value

    if "phase" in fields:
        _check_word("phase", fields["phase"], PHASES)
        if "call" in fields:
            raise ValueError("give either a phase or a call, not both")
        if kind in CORRUPTIONS and fields["phase"] in OUTSIDE_STEPS:
            raise ValueError(f"a {kind} fault can only strike in a step")
    rank, step, call = (_number(fields, name) for name in ("rank", "step", "call"))
    return Fault(kind, rank, step, fields.get("phase"), call)


def _check_word(what: str, word: str, known: Sequence[str]) -> None:
    if word in known:
        return
    close = difflib.get_close_matches(word, known, n=1)
    advice = f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(known)}"
    raise ValueError(f"unknown {what} {word!r}; {advice}")


def _number(fields: dict[str, str], name: str) -> int | None:
    if name not in fields:
        return None
    text = fields[name]
    if not re.fullmatch(r"[0-9]{1,10}", text) or int(text) > _LARGEST:
        raise ValueError(f"{name} must be a whole number from 0 to {_LARGEST}, not {text!r}")
    return int(text)


def report_missed(pending: Iterable[Fault], note: Callable[..., None]) -> None:
    """At the job's end. `note` writes an event into the journal."""
    for fault in pending:
        note("missed", fault=str(fault))
        say(f"the fault {fault} never struck: the job did not get there")
