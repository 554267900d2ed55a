"""The coordinator's own journal: what its successor needs, and what every node's journal is given."""

import json
from collections.abc import Callable
from pathlib import Path

from mulligan import faults
from mulligan.coordinator.journal import Journal

_PRIVATE = ("started", "seated", "armed", "disarmed", "begun")


class Memoirs(Journal):
    def __init__(self, path: Path) -> None:
        self.public: list[str] = []
        self.on_public: Callable[[], None] = lambda: None
        super().__init__(path)
        entries = self.entries()
        self.is_continued = len(entries) > 1
        self.public = [json.dumps(entry) for entry in entries if entry["event"] not in _PRIVATE]

        # As the last coordinator left things.
        self.has_begun = False
        self.retired: set[str] = set()
        self.pending: dict[int, faults.Fault] = {}
        self.seatings = self.armed = self.recoveries = 0
        self.checkpoint_step: int | None = None
        self.holdings: dict[str, int] = {}
        """Seats, by the identity of their agents."""
        holders: dict[int, str] = {}
        for entry in entries:
            match entry:
                case {"event": "seated", "identity": str(identity), "seat": int() | None as seat}:
                    self.seatings += 1
                    self.holdings.pop(identity, None)
                    if seat is not None:
                        if self.holdings.get(holders.get(seat, "")) == seat:
                            del self.holdings[holders[seat]]
                        self.holdings[identity], holders[seat] = seat, identity
                    if entry.get("retired"):
                        self.retired.add(identity)
                case {"event": "armed", "number": int(number), "fault": str(fault)}:
                    self.pending[number], self.armed = faults.parse(fault), number
                case {"event": "disarmed", "number": int(number)}:
                    self.pending.pop(number, None)
                case {"event": "checkpoint" | "resumed", "step": int(step)}:
                    self.checkpoint_step = step
                case {"event": "recovered"}:
                    self.recoveries += 1
                case {"event": "begun"}:
                    self.has_begun = True

    def write(self, event: str, **fields: object) -> None:
        super().write(event, **fields)
        if event not in _PRIVATE and not self._closed:
            self.public.append(json.dumps(self._entries[-1]))
            self.on_public()
