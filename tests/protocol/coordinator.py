"""A model of what surrounds `GateState` and the planner on one node: `GateDriver` and `Recoveries`."""

import itertools
from collections.abc import Iterator

from mulligan.coordinator.recovery.planner import Plan
from mulligan.protocol.messages import Restore

from . import proxies, state
from .ledger import Ledger, Outcome, Pages
from .state import GARBAGE, GateReply, Job, Message, Order, Rank, Violation, World

Event = tuple[int | None, str, World]
"""The rank that it concerns, what happens, and the world after it."""


class Coordinator:
    def __init__(self, job: Job) -> None:
        self._job, self._ledger = job, Ledger(job)
        self.sources: set[str] = set()
        """Of all plans so far, to show that the exploration got to each."""

    def start(self) -> World:
        return World((Rank(),) * self._job.ranks, self._job.faults, self._job.give_ups)

    def events(self, world: World) -> Iterator[Event]:
        # It has one thread: between the freezes of two ranks the proxies go on, but it hears nothing.
        if world.phase == state.FREEZING:
            for number, rank in enumerate(world.ranks):
                if rank.to_freeze:
                    yield number, "is frozen", self._end_freeze(world.with_rank(number, self._fence(rank)))
            return
        for number, rank in enumerate(world.ranks):
            if rank.at == state.DEAD:
                # NVML may tell of it ahead of the proxy's last messages, which only a freeze can then hear.
                fresh = rank._replace(at=state.STOPPED, outbox=rank.outbox * self._job.board, restarted=True)
                yield (
                    number,
                    "is found dead and replaced",
                    self._freeze(world.with_rank(number, fresh), number),
                )
            # These two are only gathered, so they are read once all are there.
            if rank.outbox and rank.outbox[0].kind not in ("Report", "Restored"):
                heard = world.with_rank(number, rank._replace(outbox=rank.outbox[1:]))
                for label, after in self._hear(heard, number, rank.outbox[0]):
                    yield number, f"is heard: {rank.outbox[0].kind}{label}", after
            yield from self._review(world, number)
        if world.phase != state.RUNNING:
            yield from self._lead(world)

    def _hear(self, world: World, number: int, message: Message) -> Iterator[tuple[str, World]]:
        if message.kind.startswith("Failed"):
            yield "", self._freeze(world._replace(barred=world.barred or message.kind == "Failed(unproven)"))
        else:
            for outcome in self._ledger.receive(pages_of(world), number, message):
                yield outcome.label, self._apply(world, outcome)

    def _review(self, world: World, number: int) -> Iterator[Event]:
        if (step := self._ledger.waits_at(world.ranks[number].page)) is None:
            return
        # Patience is rationed, or it would hide every deadlock at the gate.
        if any(other.met >= step and not self._awaits_reply(other, step) for other in world.ranks):
            label = "is let through, as another has passed"
        elif world.give_ups:
            label = "is let through, out of patience"
            world = world._replace(give_ups=world.give_ups - 1, guarded=False)
        else:
            return
        yield number, label, self._apply(world, self._ledger.let_through(pages_of(world), number))

    def _awaits_reply(self, rank: Rank, step: int) -> bool:
        """As one does that has passed the gate on the board."""
        is_unheard = any((each.kind, each.step) == ("Arrival", step) for each in rank.outbox)
        return is_unheard or self._ledger.waits_at(rank.page) == step

    def _apply(self, world: World, outcome: Outcome) -> World:
        ranks = [
            rank if rank.page == page else rank._replace(page=page)
            for rank, page in zip(world.ranks, outcome.pages, strict=True)
        ]
        for number, reply in outcome.replies:
            ranks[number] = self._send(ranks[number], reply)
        opened = any(reply.opened for _, reply in outcome.replies)
        return world._replace(ranks=tuple(ranks), guarded=world.guarded or opened)

    def _send(self, rank: Rank, reply: GateReply) -> Rank:
        return given(rank, reply)

    def _freeze(self, world: World, replaced: int | None = None) -> World:
        ranks = []
        for number, rank in enumerate(world.ranks):
            rank = rank._replace(to_freeze=True, is_still_heard=self._job.board and not rank.frozen)
            ranks.append(
                rank if number != replaced and proxies.can_feel_a_freeze(rank) else self._fence(rank)
            )
        world = world._replace(ranks=tuple(ranks), phase=state.FREEZING)
        # With no last messages to hear, the order makes no difference, and more histories meet this way.
        return self._end_freeze(world if self._job.board else self._hear_last(world))

    def _fence(self, rank: Rank) -> Rank:
        outbox = rank.outbox if rank.is_still_heard else tuple(m for m in rank.outbox if m.kind == "Seal")
        at_once = not self._job.freeze_first and rank.at != state.DEAD
        return rank._replace(
            frozen=True, to_freeze=False, outbox=outbox, caught_up=False, told_to_abort=at_once
        )

    def _hear_last(self, world: World) -> World:
        unheard = tuple(_last_messages(rank) if self._job.board else () for rank in world.ranks)
        if self._job.board:
            world = world._replace(
                ranks=tuple(r._replace(outbox=(), is_still_heard=False) for r in world.ranks)
            )
        return self._apply(world, self._ledger.freeze(pages_of(world), unheard))

    def _end_freeze(self, world: World) -> World:
        if any(rank.to_freeze for rank in world.ranks):
            return world
        if self._job.board:
            world = self._hear_last(world)
        ranks = (r._replace(told_to_abort=r.frozen and r.at != state.DEAD) for r in world.ranks)
        return world._replace(ranks=tuple(ranks), phase=state.AWAITING_REPORTS)

    def _lead(self, world: World) -> Iterator[Event]:
        # A Replay or a Release that is slow to come is the same as a slow rank, so these come at once.
        if world.phase == state.AWAITING_REPORTS and _all_said(world, "Report"):
            yield from self._plan(world)
        elif world.phase == state.AWAITING_RESTORES and _all_said(world, "Restored"):
            ranks = tuple(_replaying(rank) for rank in world.ranks)
            yield None, "orders the replay", world._replace(ranks=ranks, phase=state.AWAITING_REPLAYS)
        elif world.phase == state.AWAITING_REPLAYS and all(rank.caught_up for rank in world.ranks):
            ranks = tuple(r._replace(replaying=False, caught_up=False, restarted=False) for r in world.ranks)
            yield None, "releases", world._replace(ranks=ranks, phase=state.RUNNING, barred=False)

    def _plan(self, world: World) -> Iterator[Event]:
        sums = tuple(rank.outbox[0].value for rank in world.ranks)
        restarted = tuple(rank.restarted for rank in world.ranks)
        for plan in self._ledger.plans(pages_of(world), sums, restarted, world.barred):
            self._check(world, plan)
            ranks = tuple(self._order(rank, number, plan, sums) for number, rank in enumerate(world.ranks))
            label = f"plans {plan.source} ({plan.reason})"
            yield None, label, world._replace(ranks=ranks, phase=state.AWAITING_RESTORES)

    def _check(self, world: World, plan: Plan) -> None:
        steps = {restore.point.step for restore in plan.restores.values()}
        if len(steps) > 1:
            raise Violation("the ranks are restored to different steps")
        from_snapshot = any(restore.from_snapshot for restore in plan.restores.values())
        self.sources.add("snapshot" if from_snapshot else plan.source)
        # With fewer faults than ranks, a replica that no fault has struck always remains.
        if not (self._job.promises_one_step and world.guarded and self._job.faults < self._job.ranks):
            return
        # A skipped update needs two.
        if "no second replica" in plan.reason and self._job.faults == self._job.ranks - 1:
            return
        if from_snapshot:
            raise Violation(f"a snapshot is used although a healthy replica remains: {plan.reason}")
        if plan.source not in ("own", "peer"):
            raise Violation(f"the source is said to be {plan.source} although no snapshot is used")
        if max(max(rank.met, rank.delivered) for rank in world.ranks) > min(steps) + 1:
            raise Violation("more than one step is replayed")

    def _order(self, rank: Rank, number: int, plan: Plan, sums: tuple[int, ...]) -> Rank:
        restore = plan.restores[number]
        point, replica = restore.point, _replica(plan, restore)
        if restore.from_snapshot:
            weights = private = rank.snapshot_stores[point.store] if point.saved else 0
        else:
            weights, private = sums[number if replica is None else replica], rank.private_stores[point.store]
        # The proxy's checksums would catch this, but the protocol is not meant to need them.
        if (weights, private) != (point.step, point.step):
            raise Violation(f"step {point.step} is restored from weights {weights} and a store of {private}")
        from_peer = replica is not None
        order = Order(point.step, weights, restore.from_snapshot or from_peer, from_peer, restore.kept_store)
        held = self._ledger.points(rank.page)
        rank = rank._replace(
            outbox=rank.outbox[1:],
            private_stores=_only(rank.private_stores, held.point and held.point.store),
            snapshot_stores=_only(rank.snapshot_stores, held.snapshot.store),
        )
        return rank._replace(at=state.RESTORING, order=order) if rank.at == state.REPORTED else rank


def pages_of(world: World) -> Pages:
    return tuple([rank.page for rank in world.ranks])


def given(rank: Rank, reply: GateReply) -> Rank:
    """One that has failed meanwhile never reads it."""
    return rank._replace(reply=reply) if rank.at in (state.WAITING, state.PASSED) else rank


def _last_messages(rank: Rank) -> tuple[Message, ...]:
    before_fault = itertools.takewhile(lambda message: not message.kind.startswith("Failed"), rank.outbox)
    return tuple(message for message in before_fault if message.kind not in ("Report", "Restored"))


def _all_said(world: World, kind: str) -> bool:
    epoch = world.leasing.epoch if world.leasing else 0
    return all(r.outbox and (r.outbox[0].kind, r.outbox[0].epoch) == (kind, epoch) for r in world.ranks)


def _replaying(rank: Rank) -> Rank:
    rank = rank._replace(outbox=rank.outbox[1:])
    if rank.at != state.RESTORED:
        return rank
    return rank._replace(at=state.READY, replaying=True, caught_up=rank.step >= rank.delivered)


def _replica(plan: Plan, restore: Restore) -> int | None:
    for transfer in restore.transfers:
        ends = [n for n, other in plan.restores.items() for t in other.transfers if t.name == transfer.name]
        if len(ends) != 2:
            raise Violation(f"deadlock: {transfer.name} has {len(ends)} ends")
        if not transfer.sending:
            return next(number for number in ends if plan.restores[number] is not restore)
    return None


def _only(stores: tuple[int, ...], kept: int | None) -> tuple[int, ...]:
    """Assumes the worst of a store that nothing refers to, so that more histories meet in one state."""
    return tuple(value if store == kept else GARBAGE for store, value in enumerate(stores))
