"""Puts the real `GateState` and the real planner behind hashable values, so that states can be compared."""

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from mulligan.coordinator.recovery import planner
from mulligan.protocol import messages
from mulligan.protocol.gate import GateState
from mulligan.protocol.points import Block, Communicator, Count, Objects, Point, RecoveryPoints, Seal

from .state import NO_STORE, GateReply, Job, Message, Violation

_WEIGHTS, _PRIVATE = Block(0x1000, 64), Block(0x2000, 8)

Pages = tuple[int, ...]


class Outcome(NamedTuple):
    label: str
    pages: Pages
    replies: tuple[tuple[int, GateReply], ...] = ()


class Ledger:
    """A page is the number of one rank's entries in all of the gate's tables. Page 0 is a new rank's."""

    def __init__(self, job: Job) -> None:
        self._job, self._group = job, range(job.ranks)
        self._entries: list[tuple[tuple[str, object], ...]] = []
        self._numbers: dict[str, int] = {}
        gate = job.gate()
        for number in self._group:
            gate.admit(number, RecoveryPoints())
        self.pages(gate)
        # The same few questions come up in a great many states.
        for name in ("receive", "let_through", "freeze", "plans", "points", "waits_at", "is_saving", "real"):
            setattr(self, name, functools.cache(getattr(self, name)))

    def points(self, page: int) -> RecoveryPoints:
        return dict(self._entries[page])["_points"]

    def waits_at(self, page: int) -> int | None:
        arrival = dict(self._entries[page]).get("waiting")
        return arrival and arrival.step

    def is_saving(self, page: int) -> bool:
        return "saving" in dict(self._entries[page])

    def real(self, message: Message) -> object:
        """As the product has it, if the gate has to do with it."""
        if message.kind == "Seal":
            return Seal(self._point(message), (message.value,), self._job.skippable)
        if message.kind == "Saved":
            return messages.Saved(self._snapshot(message), 0.0)
        return self._arrival(message) if message.kind == "Arrival" else message

    def receive(self, pages: Pages, number: int, message: Message) -> list[Outcome]:
        """One for each decision about a snapshot that makes a difference."""
        outcomes = {}
        for snapshot in self._job.snapshots:
            gate = self.gate(pages)
            replies = tuple(self._hear(gate, number, self.real(message), snapshot))
            label = f", and the gate opens{' for a snapshot' * snapshot}" * (len(replies) == len(pages))
            outcomes.setdefault((self.pages(gate), replies), label)
        return [Outcome(label, *outcome) for outcome, label in outcomes.items()]

    def let_through(self, pages: Pages, number: int) -> Outcome:
        gate = self.gate(pages)
        reply = modelled(gate.let_through(number))
        return Outcome("", self.pages(gate), ((number, reply),))

    def freeze(self, pages: Pages, unheard: tuple[tuple[Message, ...], ...]) -> Outcome:
        """What is `unheard` is of the epoch that ends here."""
        gate, replies = self.gate(pages), []

        def hear(number: int, epoch: int, message: object) -> None:
            if epoch == 1 or isinstance(message, Seal):
                replies.extend(self._hear(gate, number, message, max(self._job.snapshots)))

        gate.freeze(dict.fromkeys(self._group, 0), 1, lambda n: [(0, self.real(m)) for m in unheard[n]], hear)
        return Outcome("", self.pages(gate), tuple(replies))

    def plans(
        self, pages: Pages, sums: tuple[int, ...], restarted: tuple[bool, ...], barred: bool
    ) -> list[planner.Plan]:
        """One for each order of the ranks: the choice of replicas depends on it, and sorting hides it."""
        reports = [
            (number, planner.RankReport(number, self.points(page), (sums[number],), restarted[number]))
            for number, page in enumerate(pages)
        ]
        why = "a refill had the wrong checksum" if barred else ""
        try:
            return [planner.plan(dict(order), 1, why) for order in itertools.permutations(reports)]
        except planner.Impossible as error:
            raise Violation(f"no source is left: {error}") from None

    def _hear(
        self, gate: GateState, number: int, message: object, snapshot: bool
    ) -> Iterable[tuple[int, GateReply]]:
        """As `GateDriver` does it. Returns the replies."""
        if isinstance(message, Seal):
            gate.seal(number, message)
        elif isinstance(message, messages.Saved):
            gate.saved(number, message.snapshot)
        elif (behind := gate.arrive(number, message, self._group)) is None:
            next_round = message.step if self._job.board else 0
            return [(n, modelled(reply, next_round)) for n, reply in gate.open(self._group, snapshot).items()]
        else:
            return [(each, modelled(gate.let_through(each))) for each in behind]
        return ()

    def gate(self, pages: Pages) -> GateState:
        gate = self._job.gate()
        for number, page in enumerate(pages):
            for table, entry in self._entries[page]:
                getattr(gate, table)[number] = entry
        return gate

    def pages(self, gate: GateState) -> Pages:
        pages, tables = [], {name: table for name, table in vars(gate).items() if isinstance(table, dict)}
        for number in self._group:
            _check_commits(gate.points[number])
            entries = tuple((name, table[number]) for name, table in tables.items() if number in table)
            key = repr(entries)  # points hold dictionaries, and so have no hash
            if key not in self._numbers:
                self._numbers[key] = len(self._entries)
                self._entries.append(entries)
            pages.append(self._numbers[key])
        return tuple(pages)

    def _objects(self, step: int) -> Objects:
        world = Communicator("world", 0, 0, (), Count(self._job.ranks, step, 0))
        return Objects(communicators={0: world})

    def _point(self, message: Message) -> Point:
        step, store, objects = message.step, message.store, self._objects(message.step)
        return Point(step, step=step, objects=objects, saved=(_PRIVATE,), store=store, replicated=(_WEIGHTS,))

    def _snapshot(self, message: Message) -> Point:
        _, step, store, value, _ = message
        objects = self._objects(step)
        return Point(step, step=step, objects=objects, saved=(_WEIGHTS,), saved_sums=(value,), store=store)

    def _arrival(self, message: Message) -> messages.Arrival:
        point = None if message.store == NO_STORE else self._point(message)
        inputs = message.value if point and self._job.held else None
        seal = Seal(point, (message.value,), False) if point and not self._job.held else None
        counts = self._objects(message.step).counts
        return messages.Arrival(counts, message.step, 0, True, point, inputs, seal)


def modelled(reply: messages.GateReply, next_round: int = 0) -> GateReply:
    if reply.snapshot is None:
        return GateReply(reply.opened, NO_STORE, next_round)
    # The model's pool has two places, and a snapshot takes one that it was not told to keep.
    return GateReply(reply.opened, min({0, 1} - {kept.store for kept in reply.snapshot.kept}), next_round)


def _check_commits(held: RecoveryPoints) -> None:
    if held.seal and held.seal.sums != (held.point.step,):
        raise Violation("a point is committed with the wrong weights")
    if held.snapshot.saved and held.snapshot.saved_sums != (held.snapshot.step,):
        raise Violation("a snapshot is committed with the wrong weights")
