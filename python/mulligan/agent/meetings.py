"""Runs the gate for live ranks: when to wait, and when to take a snapshot."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence

from mulligan import messages
from mulligan._native import lib
from mulligan.agent.gates import Gates
from mulligan.agent.halts import Halts
from mulligan.agent.inquiries import Inquiries
from mulligan.agent.keeper import Keeper
from mulligan.agent.trainer import Trainer
from mulligan.agent.trials import Trials
from mulligan.points import Holdings, is_behind, is_consistent

# How long a rank is held for one that is busy on the host, which might be waiting for the held one.
_PATIENCE_SECONDS = 10.0
_SHORT_PATIENCE_SECONDS = 0.05
_CUT_PATIENCE_SECONDS = 1.0


class Meetings:
    def __init__(
        self, gates: Gates, keeper: Keeper, halts: Halts, inquiries: Inquiries, trials: Trials
    ) -> None:
        self._gates, self._keeper, self._halts = gates, keeper, halts
        self._inquiries, self._trials = inquiries, trials
        self._is_freezing = False
        self._turns = itertools.count(1)
        self._approaching: dict[int, messages.Arrival] = {}
        self._held_since: dict[int, float] = {}

    def approach(self, trainer: Trainer, message: messages.Approach) -> None:
        self._approaching[trainer.number] = message.arrival

    def complete(self, trainer: Trainer, message: messages.Arrived) -> messages.Arrival:
        arrival = self._approaching.pop(trainer.number)
        assert arrival.point
        point = dataclasses.replace(arrival.point, saved_sums=message.saved_sums)
        return dataclasses.replace(arrival, point=point, inputs=message.inputs, mark=message.mark)

    def arrive(self, trainer: Trainer, arrival: messages.Arrival, group: Sequence[Trainer]) -> None:
        protection, now = trainer.protection, time.monotonic()
        protection.live_bytes = arrival.live_bytes
        if arrival.at_update:
            protection.step_seconds, protection.update_time = now - protection.update_time, now
            protection.reason = arrival.reason
            self._halts.on_step(trainer, arrival.step)
        stragglers = self._gates.arrive(trainer.number, arrival, [member.number for member in group])
        if stragglers is None:
            self._open(group)
        for member in group:
            if member.number in (stragglers or ()):
                self._let_through(member)

    def saved(self, trainer: Trainer, message: messages.Saved, group: Sequence[Trainer]) -> None:
        protection = trainer.protection
        protection.snapshot_seconds, protection.copied_bytes = message.seconds, message.copied_bytes
        protection.copy_seconds, protection.no_snapshot = message.copy_seconds, message.obstacle
        group = [member for member in group if member.number in self._gates.saving[trainer.number]]
        # A rehearsal needs the new snapshot, and puts the old one back unless all is well.
        is_suspect = bool(self._inquiries.case_of(group)) and not protection.is_rehearsing
        # Just before a freeze, the marks that would tell are no longer examined.
        is_suspect |= self._is_freezing and self._gates.holdings[trainer.number].snapshot is not None
        committed = self._gates.saved(trainer.number, None if is_suspect else message.snapshot)
        if committed is None:
            return
        if committed or any(member.protection.no_snapshot for member in group):
            for member in group:
                member.protection.snapshot_time = time.monotonic()
                snapshot = self._gates.holdings[member.number].snapshot
                if not protection.is_rehearsing:
                    member.pool.shrink([*member.lent, snapshot] if snapshot else member.lent)
        if protection.is_rehearsing:
            self._trials.saved(group, committed)
        else:
            self._halts.saved(group)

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
        self._halts.freeze(group)
        self._trials.freeze(group)
        self._inquiries.freeze(group)
        for member in group:
            self._held_since.pop(member.number, None)
            self._approaching.pop(member.number, None)

    def review(self, group: Sequence[Trainer], now: float) -> None:
        """Lets go of ranks that are held for others who will not come."""
        held = [m for m in group if m.number in self._gates.waiting or m.shared.draining]
        absent = [member for member in group if member not in held]
        for member in absent:
            self._held_since.pop(member.number, None)
        for member in held:
            # A rank whose device is working, or hung, is worth the wait: it arrives, or starts a recovery.
            if any(m.shared.activity == lib.MG_BUSY or m.number in self._gates.saving for m in absent):
                self._held_since[member.number] = now
            waited = now - self._held_since.setdefault(member.number, now)
            arrival = self._gates.waiting.get(member.number)
            if arrival is None:
                if any(is_behind(member.counts(), other.counts()) for other in group):
                    member.send(messages.GiveUp())  # it would only arrive to be let through
                elif waited > self._patience(member, None) and not is_consistent(m.counts() for m in group):
                    self._time_out(member, waited)
                    member.send(messages.GiveUp())
            elif any(
                is_behind(arrival.counts, other.counts()) or _has_finished(other)
                for other in group
                if other is not member
            ):
                self._let_through(member)
            elif absent and waited > self._patience(member, arrival):
                self._time_out(member, waited)
                self._let_through(member)

    def _patience(self, trainer: Trainer, arrival: messages.Arrival | None) -> float:
        if arrival and not arrival.at_update:
            return _CUT_PATIENCE_SECONDS
        # After two updates in a row without the others, as in some pipelines, they are unlikely to come.
        alone = arrival.step - 1 - trainer.protection.joint_step if arrival else 0
        return _PATIENCE_SECONDS if max(trainer.protection.timeouts, alone) < 2 else _SHORT_PATIENCE_SECONDS

    def _time_out(self, trainer: Trainer, waited: float) -> None:
        trainer.protection.timeouts += 1
        self._held_since.pop(trainer.number, None)
        self._keeper.postpone_cut(trainer, waited)

    def _let_through(self, trainer: Trainer) -> None:
        if (arrival := self._gates.waiting[trainer.number]).at_update:
            trainer.protection.reason = "the ranks did not take their last optimizer step together"
            trainer.protection.missed_snapshot = self._keeper.is_due(trainer, arrival)
        self._held_since.pop(trainer.number, None)
        self._send(trainer, self._gates.let_through(trainer.number))

    def _send(self, trainer: Trainer, verdict: messages.Verdict) -> None:
        trainer.send(dataclasses.replace(verdict, just_in_time=not trainer.protection.barred))

    def _open(self, group: Sequence[Trainer]) -> None:
        arrivals = {member.number: self._gates.waiting[member.number] for member in group}
        before = {member.number: self._gates.holdings[member.number] for member in group}
        halting = self._halts.is_demanded
        sampling = wanted = False
        if not self._is_freezing:
            if self._inquiries.at_meeting(group, arrivals, lambda: self._trials.is_possible(group, arrivals)):
                return
            sampling = self._trials.is_sampling(group, arrivals)
            wanted = sampling or halting or self._trials.is_due(group, arrivals)
            wanted = wanted or any(self._keeper.is_due(m, arrivals[m.number]) for m in group)
            wanted = wanted and self._keeper.make_room(group)
        trial = self._trials.plan(group, arrivals, sampling) if wanted else None
        verdicts = self._gates.open(list(arrivals), wanted)
        if wanted and halting:
            self._halts.ordered(group)
        turn, places = next(self._turns), tuple(member.number % lib.MG_BOARD_PLACES for member in group)
        for member, place in zip(group, places, strict=True):
            verdict = dataclasses.replace(
                verdicts[member.number],
                next_turn=messages.Turn(turn, place, places),
                needs_seal=_needs_seal(member.number, arrivals, before),
            )
            member.protection.timeouts, member.protection.missed_snapshot = 0, False
            if all(arrival.at_update for arrival in arrivals.values()):
                member.protection.joint_step = arrivals[member.number].step
            self._held_since.pop(member.number, None)
            if verdict.snapshot:
                member.protection.cut = messages.FindCut(False)
                # With no older snapshot the step would go unprotected, and a rehearsal loads this one.
                behind = bool(verdict.snapshot.kept) and not (sampling or trial or halting)
                order = dataclasses.replace(verdict.snapshot, behind=behind, lean=not sampling, hold=halting)
                verdict = dataclasses.replace(verdict, snapshot=self._keeper.complete(member, order))
            if trial:
                verdict = dataclasses.replace(verdict, rehearse_from=trial.starts[member.number])
            self._send(member, verdict)


def _needs_seal(
    number: int, arrivals: Mapping[int, messages.Arrival], before: Mapping[int, Holdings]
) -> bool:
    others, inputs, seal = arrivals.keys() - {number}, arrivals[number].inputs, before[number].seal
    if inputs is not None and any(arrivals[other].inputs == inputs for other in others):
        return False
    return not seal or any((theirs := before[other].seal) and theirs.sums == seal.sums for other in others)


def _has_finished(trainer: Trainer) -> bool:
    shared = trainer.shared
    return bool(shared.script_error) or (not trainer.alive and shared.dispatched == shared.tail)
