"""Puts the real `Gates` and the real planner behind hashable values, so that states can be compared."""

import functools
import itertools
from typing import NamedTuple

from mulligan.coordinator.recovery import planner
from mulligan.protocol import messages
from mulligan.protocol.gate import Gates
from mulligan.protocol.points import Block, Communicator, Count, Holdings, Objects, Point, Seal

from .state import NO_STORE, GateReply, Job, Message, Violation

_WEIGHTS, _PRIVATE = Block(0x1000, 64), Block(0x2000, 8)

Pages = tuple[int, ...]


class Outcome(NamedTuple):
    label: str
    pages: Pages
    replies: tuple[tuple[int, GateReply], ...] = ()


class Ledger:
    """A page is the number of one rank's entries in all of `Gates`' tables. Page 0 is a new rank's."""

    def __init__(self, job: Job) -> None:
        self._job, self._group = job, range(job.ranks)
        self._entries: list[tuple[tuple[str, object], ...]] = []
        self._numbers: dict[str, int] = {}
        gates = job.gates()
        gates.holdings = {number: Holdings() for number in self._group}
        self._pages(gates)
        # The same few questions come up in a great many states.
        for name in ("receive", "let_through", "freeze", "plans", "holdings", "waits_at"):
            setattr(self, name, functools.cache(getattr(self, name)))

    def holdings(self, page: int) -> Holdings:
        return dict(self._entries[page])["holdings"]

    def waits_at(self, page: int) -> int | None:
        arrival = dict(self._entries[page]).get("waiting")
        return arrival and arrival.step

    def receive(self, pages: Pages, number: int, message: Message) -> list[Outcome]:
        """As `Node._on_message` and `GateDriver` do it."""
        gates = self._gates(pages)
        if message.kind == "Seal":
            gates.seal(number, Seal(self._point(message), (message.value,), self._job.skippable))
        elif message.kind == "Saved":
            gates.saved(number, self._snapshot(message))
        elif (stragglers := gates.arrive(number, self._arrival(message), self._group)) is None:
            return [self._open(self._pages(gates), snapshot) for snapshot in self._job.snapshots]
        else:
            replies = tuple((each, _verdict(gates.let_through(each))) for each in stragglers)
            return [Outcome("", self._pages(gates), replies)]
        return [Outcome("", self._pages(gates))]

    def let_through(self, pages: Pages, number: int) -> Outcome:
        gates = self._gates(pages)
        reply = _verdict(gates.let_through(number))
        return Outcome("", self._pages(gates), ((number, reply),))

    def freeze(self, pages: Pages) -> Pages:
        gates = self._gates(pages)
        gates.freeze(self._group)
        return self._pages(gates)

    def plans(
        self, pages: Pages, sums: tuple[int, ...], restarted: tuple[bool, ...], barred: bool
    ) -> list[planner.Plan]:
        """One for each order of the ranks: the choice of donors depends on it, and sorting hides it."""
        reports = [
            (number, planner.RankReport(number, self.holdings(page), (sums[number],), restarted[number]))
            for number, page in enumerate(pages)
        ]
        why = "a refill had the wrong checksum" if barred else ""
        try:
            return [planner.plan(dict(order), 1, why) for order in itertools.permutations(reports)]
        except planner.Impossible as error:
            raise Violation(f"no source is left: {error}") from None

    def _open(self, pages: Pages, snapshot: bool) -> Outcome:
        gates = self._gates(pages)
        replies = tuple((each, _verdict(said)) for each, said in gates.open(self._group, snapshot).items())
        return Outcome(f", and all have met{' for a snapshot' * snapshot}", self._pages(gates), replies)

    def _gates(self, pages: Pages) -> Gates:
        gates = self._job.gates()
        for number, page in enumerate(pages):
            for table, entry in self._entries[page]:
                getattr(gates, table)[number] = entry
        return gates

    def _pages(self, gates: Gates) -> Pages:
        pages = []
        for number in self._group:
            _check_commits(gates.holdings[number])
            entries = tuple((name, table[number]) for name, table in vars(gates).items() if number in table)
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
        _, step, store, value = message
        objects = self._objects(step)
        return Point(step, step=step, objects=objects, saved=(_WEIGHTS,), saved_sums=(value,), store=store)

    def _arrival(self, message: Message) -> messages.Arrival:
        point = None if message.store == NO_STORE else self._point(message)
        inputs = message.value if point and self._job.held else None
        seal = Seal(point, (message.value,), False) if point and not self._job.held else None
        counts = self._objects(message.step).counts
        return messages.Arrival(counts, message.step, 0, True, point, inputs, seal)


def _verdict(reply: messages.GateReply) -> GateReply:
    if reply.snapshot is None:
        return GateReply(reply.opened, NO_STORE)
    # The model's pool has two places, and a snapshot takes one that it was not told to keep.
    return GateReply(reply.opened, min({0, 1} - {kept.store for kept in reply.snapshot.kept}))


def _check_commits(held: Holdings) -> None:
    if held.seal and held.seal.sums != (held.point.step,):
        raise Violation("a point is committed with the wrong weights")
    if held.snapshot.saved and held.snapshot.saved_sums != (held.snapshot.step,):
        raise Violation("a snapshot is committed with the wrong weights")
