"""What a journal says of a job's time. No I/O. Any field may be missing or damaged."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Entry = Mapping[str, Any]
_LONGEST_SECONDS = 1e10
_MOST_RANKS = 100_000


def number(value: object) -> float:
    return float(value) if isinstance(value, int | float) and 0 <= value <= _LONGEST_SECONDS else 0.0


def ranks_of(entry: Entry) -> list[int]:
    listed = entry.get("ranks")
    if not isinstance(listed, list):
        return []
    ranks = (each.get("rank") if isinstance(each, dict) else each for each in listed)
    return [rank for rank in ranks if isinstance(rank, int) and 0 <= rank < _MOST_RANKS]


def format_ranks(ranks: Iterable[int]) -> str:
    """Such as `0-7, 12`."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1][1:] = [rank]
        else:
            runs.append([rank])
    return ", ".join("-".join(map(str, run)) for run in runs)


@dataclass(frozen=True)
class Recovery:
    entry: Entry
    start: float
    """Since the job started."""
    seconds: float
    phases: Mapping[str, float]


class History:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        self._origin = number(entries[0]["time"])
        self.seconds = max(map(self.time_of, entries))
        self.ranks = sorted({rank for entry in entries for rank in ranks_of(entry)})
        self.recoveries = [self._recovery(entry) for entry in self.named("recovered")]

    def named(self, event: str) -> list[Entry]:
        return [entry for entry in self.entries if entry["event"] == event]

    def time_of(self, entry: Entry) -> float:
        return max(number(entry["time"]) - self._origin, 0.0)

    def seconds_lost(self) -> float:
        """To recoveries and checkpoints, and to the work that a rewind made the script do again."""
        lost = sum(number(entry.get("stall_seconds")) for entry in self.named("checkpoint"))
        for recovery in self.recoveries:
            lost += recovery.seconds
            if recovery.entry.get("source") == "disk":
                saves = (self.time_of(entry) for entry in self.named("checkpoint"))
                lost += recovery.start - max((at for at in saves if at <= recovery.start), default=0.0)
        return lost

    def seconds_lost_to_restarts(self, interval: float, restart: float) -> float:
        """Had each fault sent the job back to a checkpoint, with one at no cost every `interval`."""
        lost = stalled = 0.0
        for recovery in self.recoveries:
            lost += restart + math.fmod(max(recovery.start - stalled, 0.0), interval)
            stalled += recovery.seconds
        return lost

    def _recovery(self, entry: Entry) -> Recovery:
        seconds, phases = number(entry.get("seconds")), entry.get("phases")
        parts = {name: number(taken) for name, taken in phases.items()} if isinstance(phases, dict) else {}
        return Recovery(entry, max(self.time_of(entry) - seconds, 0.0), seconds, parts)
