"""What a trainer has said under a lease, and whether a gate may open without the referee. No I/O."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from mulligan.protocol import messages
from mulligan.protocol.points import Common, Seal

Said = (
    messages.Approach
    | messages.Arrived
    | messages.Arrival
    | messages.Sealed
    | Seal
    | messages.Mark
    | messages.WeightsRead
    | messages.NanHeld
    | messages.Join
    | messages.Saved
)
_ROUTINE = messages.Approach, messages.Arrived, messages.Arrival, messages.Sealed, Seal, messages.Mark


class NeedsCoordinator(Exception):
    """It takes the referee."""


class Tally(NamedTuple):
    """Of the members of a communicator or of a class of twins that have arrived so far."""

    size: int
    members: int
    value: tuple[int | None, ...]
    """What all must agree on."""
    balance: int = 0


def add_up(parts: Iterable[Mapping[str, Tally]]) -> dict[str, Tally]:
    """Those that are complete drop out, so a sum stays small however many nodes it covers."""
    sums: dict[str, Tally] = {}
    for tallies in parts:
        for name, tally in tallies.items():
            if (old := sums.pop(name, None)) is not None:
                if (old.size, old.value) != (tally.size, tally.value):
                    raise NeedsCoordinator
                balance = (old.balance + tally.balance) % 2**64
                tally = Tally(tally.size, old.members + tally.members, tally.value, balance)
            if tally.members < tally.size:
                sums[name] = tally
            elif tally.balance:
                raise NeedsCoordinator
    return sums


@dataclass
class LeaseBuffer:
    epoch: int
    reply: Common[messages.GateReply]
    opened: messages.Arrival | None = None
    """At the last gate that has opened."""
    marks: list[messages.Mark] = field(default_factory=list)
    """Up to that gate. Nothing in them was odd."""
    said: list[Said] = field(default_factory=list)
    """Since that gate."""

    def add(self, message: Said) -> None:
        """Raises Odd, but keeps the message, if the referee must hear it now."""
        if isinstance(message, messages.Arrived) and isinstance(approach := self._pop(), messages.Approach):
            message = message.complete(approach.arrival)
        self.said.append(message)
        is_news = isinstance(message, messages.Mark) and (message.has_nan or message.is_new_model)
        if is_news or not isinstance(message, _ROUTINE):
            raise NeedsCoordinator

    @property
    def arrival(self) -> messages.Arrival | None:
        return next((each for each in self.said if isinstance(each, messages.Arrival)), None)

    def tallies(self, twins: tuple[int, int] | None) -> dict[str, Tally]:
        """Precondition: it has arrived."""
        arrival, marks = self.arrival, self._fresh_marks()
        assert arrival
        if not arrival.at_update or bool(arrival.point) != self.reply.opened:
            raise NeedsCoordinator
        # Among twins, a write between updates is the script's if it left them equal.
        if any(mark.has_nan or (mark.changed and (twins is None or mark.before is None)) for mark in marks):
            raise NeedsCoordinator
        tallies = {
            name: Tally(count.size, 1, (count.collectives,), count.balance)
            for name, count in arrival.counts.items()
        }
        if twins:
            digests = tuple(digest for mark in marks for digest in (mark.step, mark.before, mark.after))
            tallies[f"twins {twins[0]}"] = Tally(twins[1], 1, digests)
        return tallies

    def open(self) -> None:
        """Every rank has arrived."""
        self.marks += self._fresh_marks()
        self.opened = self.arrival
        del self.said[: self._through_arrival()]

    def _through_arrival(self) -> int:
        return next(at for at, each in enumerate(self.said, 1) if isinstance(each, messages.Arrival))

    def _fresh_marks(self) -> list[messages.Mark]:
        said = self.said[: self._through_arrival()]
        marks = (each.mark if isinstance(each, messages.Arrival) else each for each in said)
        return [mark for mark in marks if isinstance(mark, messages.Mark)]

    def _pop(self) -> Said | None:
        """The last Approach."""
        for at in reversed(range(len(self.said))):
            if isinstance(self.said[at], messages.Approach):
                return self.said.pop(at)
        return None
