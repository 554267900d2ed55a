"""Runs the gate for live ranks: when to wait, and when to take a snapshot."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from mulligan._native import lib
from mulligan.coordinator.ranks import Numbers
from mulligan.coordinator.sdc.triage import Triage
from mulligan.coordinator.steps.quiesce import Quiesce
from mulligan.coordinator.steps.snapshot_policy import SnapshotPolicy
from mulligan.coordinator.steps.validation import Validations
from mulligan.protocol import messages, orders
from mulligan.protocol.gate import Gates
from mulligan.protocol.points import Frontier, Holdings, is_consistent
from mulligan.protocol.trainer import Trainer

# How long a rank is held for one that is busy on the host, which might be waiting for the held one.
_PATIENCE_SECONDS = 10.0
_SHORT_PATIENCE_SECONDS = 0.05
_CUT_PATIENCE_SECONDS = 1.0


class GateDriver:
    def __init__(
        self,
        gates: Gates,
        snapshot_policy: SnapshotPolicy,
        quiesce: Quiesce,
        triage: Triage,
        validations: Validations,
        has_board: bool,
        on_step: Callable[[Trainer, int], None],
        on_opened: Callable[[Mapping[int, messages.Arrival], Mapping[int, messages.GateReply]], None],
    ) -> None:
        """`on_step` is called as a rank arrives at the last update of a step, so that it can be held there.

        `on_opened` is called just before the gate's replies go out.
        """
        self._has_board, self._on_step, self._on_opened = has_board, on_step, on_opened
        self._gates, self._snapshot_policy, self._quiesce = gates, snapshot_policy, quiesce
        self._triage, self._validations = triage, validations
        self._is_freezing = False
        self._turns = itertools.count(1)
        self._approaching: dict[int, messages.Arrival] = {}
        self._held_since: dict[int, float] = {}

    def approach(self, trainer: Trainer, message: messages.Approach) -> None:
        self._approaching[trainer.number] = message.arrival

    def complete(self, trainer: Trainer, message: messages.Arrived) -> messages.Arrival:
        return message.complete(self._approaching.pop(trainer.number))

    def arrive(self, trainer: Trainer, arrival: messages.Arrival, group: Sequence[Trainer]) -> None:
        iteration = arrival.iteration
        again = functools.partial(self.arrive, trainer, arrival, group)
        if (
            arrival.at_update
            and not self._is_freezing
            and self._quiesce.stops(trainer, iteration.is_first, again)
        ):
            return
        trainer.updates.live_bytes = arrival.live_bytes
        if arrival.at_update:
            trainer.updates.note_update(arrival, time.monotonic())
            if iteration.ending != "pending":
                self._on_step(trainer, iteration.number)
        stragglers = self._gates.arrive(trainer.number, arrival, Numbers(group))
        if stragglers is None:
            self._open(group)
        for member in _among(group, set(stragglers)) if stragglers else ():
            self._let_through(member)

    def saved(self, trainer: Trainer, message: messages.Saved, group: Sequence[Trainer]) -> None:
        self._snapshot_policy.on_saved(trainer, message)
        if len(group) != len(saving := self._gates.saving[trainer.number]):
            group = _among(group, saving)
        # A rehearsal needs the new snapshot, and puts the old one back unless all is well.
        is_suspect = bool(self._triage.suspicion_of(group)) and not trainer.validation.is_validating
        # Just before a freeze, the marks that would tell are no longer examined.
        is_suspect |= self._is_freezing and self._gates.holdings[trainer.number].snapshot is not None
        committed = self._gates.saved(trainer.number, None if is_suspect else message.snapshot)
        if committed is None:
            return
        if committed or any(member.snapshots.no_snapshot for member in group):
            for member in group:
                self._snapshot_policy.restart_interval(member)
                snapshot = self._gates.holdings[member.number].snapshot
                if not trainer.validation.is_validating:
                    member.host.order(orders.Shrink(member.number, snapshot))
        if trainer.validation.is_validating:
            self._validations.saved(group, committed)
        else:
            self._quiesce.saved(group)

    @contextlib.contextmanager
    def last_arrivals(self) -> Iterator[None]:
        """Just before a freeze. A snapshot would be cancelled, and might have pushed the old one out."""
        self._is_freezing = True
        try:
            yield
        finally:
            self._is_freezing = False

    def freeze(self, group: Sequence[Trainer]) -> None:
        self._gates.freeze([member.number for member in group])
        self._quiesce.freeze(group)
        self._validations.freeze(group)
        self._triage.freeze(group)
        for member in group:
            self._held_since.pop(member.number, None)
            self._approaching.pop(member.number, None)

    def review(self, group: Sequence[Trainer], now: float) -> None:
        """Lets go of ranks that are held for others who will not come."""
        waiting = self._gates.waiting
        held = [m for m in group if m.number in waiting or m.shared.draining]
        absent = _among(group, {m.number for m in group} - {m.number for m in held})
        for member in absent:
            self._held_since.pop(member.number, None)
        if not held:
            return
        counts = {m: waiting[m.number].counts if m.number in waiting else m.counts() for m in group}
        frontier, is_whole = Frontier(counts.values()), is_consistent(counts.values())
        finished = [member for member in group if _has_finished(member)][:2]
        # A rank whose device is working, or hung, is worth the wait: it arrives, or starts a recovery.
        is_worthwhile = any(
            m.shared.activity == lib.MG_BUSY or m.number in self._gates.saving for m in absent
        )
        for member in held:
            if is_worthwhile:
                self._held_since[member.number] = now
            waited = now - self._held_since.setdefault(member.number, now) - member.host.lag
            arrival = waiting.get(member.number)
            if arrival is None:
                if frontier.awaits(counts[member]):
                    member.send(messages.GiveUp())  # it would only arrive to be let through
                elif waited > self._patience(member, None) and not is_whole:
                    self._time_out(member, waited)
                    member.send(messages.GiveUp())
            elif frontier.awaits(arrival.counts) or any(other is not member for other in finished):
                self._let_through(member)
            elif absent and waited > self._patience(member, arrival):
                self._time_out(member, waited)
                self._let_through(member)

    def _patience(self, trainer: Trainer, arrival: messages.Arrival | None) -> float:
        if arrival and not arrival.at_update:
            return _CUT_PATIENCE_SECONDS
        # After two updates in a row without the others, as in some pipelines, they are unlikely to come.
        alone = arrival.step - 1 - trainer.updates.joint_step if arrival else 0
        return _PATIENCE_SECONDS if max(trainer.updates.timeouts, alone) < 2 else _SHORT_PATIENCE_SECONDS

    def _time_out(self, trainer: Trainer, waited: float) -> None:
        trainer.updates.timeouts += 1
        self._held_since.pop(trainer.number, None)
        self._snapshot_policy.postpone_cut(trainer, waited)

    def _let_through(self, trainer: Trainer) -> None:
        if (arrival := self._gates.waiting[trainer.number]).at_update:
            trainer.updates.reason = "the ranks did not take their last optimizer step together"
            self._snapshot_policy.on_let_through(trainer, arrival)
        self._held_since.pop(trainer.number, None)
        reply = self._gates.let_through(trainer.number)
        trainer.send(dataclasses.replace(reply, just_in_time=not trainer.validation.barred))

    def _open(self, group: Sequence[Trainer]) -> None:
        arrivals = {member.number: self._gates.waiting[member.number] for member in group}
        before = {member.number: self._gates.holdings[member.number] for member in group}
        for member in group:
            held = before[member.number]
            if held.seal and held.snapshot and held.seal.point.position == held.snapshot.position:
                member.updates.snapshot_point = held.seal.point
        endings = {arrival.iteration.ending for arrival in arrivals.values()}
        halting, is_certain = self._quiesce.is_demanded and "pending" not in endings, endings == {"certain"}
        sampling = wanted = False
        if not self._is_freezing:
            if self._triage.at_gate(group, arrivals, lambda: self._validations.is_possible(group, arrivals)):
                return
            sampling = self._validations.is_sampling(group, arrivals)
            wanted = sampling or halting or self._validations.is_due(group, arrivals)
            wanted = wanted or any(self._snapshot_policy.is_due(m, arrivals[m.number]) for m in group)
            wanted = wanted and self._snapshot_policy.make_room(group)
        validation = self._validations.plan(group, arrivals, sampling) if wanted else None
        replies = dict(self._gates.open(list(arrivals), wanted))
        if wanted and halting:
            self._quiesce.ordered(group, is_certain)
        turn, places = next(self._turns), tuple(member.number % lib.MG_BOARD_PLACES for member in group)
        # A rank that is to stop at its next update must not begin it on the board's word.
        has_board = self._has_board and (is_certain or not halting)
        sealers = _must_seal(arrivals, before)
        is_joint = all(arrival.at_update for arrival in arrivals.values())
        for member, place in zip(group, places, strict=True):
            reply = dataclasses.replace(
                replies[member.number],
                next_turn=messages.Turn(turn, place, places) if has_board else None,
                needs_seal=member.number in sealers,
                just_in_time=not member.validation.barred,
            )
            member.updates.timeouts = 0
            self._snapshot_policy.on_opened(member, reply)
            if is_joint:
                member.updates.joint_step = arrivals[member.number].step
            self._held_since.pop(member.number, None)
            if reply.snapshot:
                # With no older snapshot the step would go unprotected, and a rehearsal loads this one.
                behind = bool(reply.snapshot.kept) and not (sampling or validation or halting)
                hold = halting and is_certain
                order = dataclasses.replace(reply.snapshot, behind=behind, lean=not sampling, hold=hold)
                reply = dataclasses.replace(reply, snapshot=self._snapshot_policy.complete(member, order))
            if validation:
                reply = dataclasses.replace(reply, validate_from=validation.starts[member.number])
            replies[member.number] = reply
        if not self._is_freezing:
            self._on_opened(arrivals, replies)
        for member in group:
            member.send(replies[member.number])


def _among(group: Sequence[Trainer], numbers: Collection[int]) -> list[Trainer]:
    return [member for member in group if member.number in numbers]


def _must_seal(arrivals: Mapping[int, messages.Arrival], before: Mapping[int, Holdings]) -> set[int]:
    """Ranks whose update fewer than two others repeat, unless no other had their weights either."""
    inputs = Counter(arrival.inputs for arrival in arrivals.values() if arrival.inputs is not None)
    alone = [number for number, each in arrivals.items() if each.inputs is None or inputs[each.inputs] < 3]
    sums = Counter(held.seal.sums for held in before.values() if held.seal) if alone else Counter()
    return {number for number in alone if not (seal := before[number].seal) or sums[seal.sums] > 1}


def _has_finished(trainer: Trainer) -> bool:
    shared = trainer.shared
    return bool(shared.script_error) or (not trainer.alive and shared.dispatched == shared.tail)
