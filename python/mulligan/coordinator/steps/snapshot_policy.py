"""Decides when snapshots are taken, and keeps them and the logs within their budgets."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence

from mulligan._native import lib
from mulligan.coordinator.steps.quiesce import Quiesce
from mulligan.errors import say
from mulligan.host.memory import GIB, format_size
from mulligan.job import intervals
from mulligan.job.settings import Settings
from mulligan.protocol import messages, orders
from mulligan.protocol.gate import GateState
from mulligan.protocol.pool import bytes_on_disk
from mulligan.protocol.trainer import Trainer

_STUCK_SECONDS = 2.0
# Shares of the log budget used since the last snapshot.
_SNAPSHOT_AT = 0.4
_CUT_AT = 0.6
_WORTH_A_LINE = GIB


class SnapshotPolicy:
    def __init__(self, settings: Settings, gate: GateState, quiesce: Quiesce) -> None:
        self._settings, self._gate, self._quiesce = settings, gate, quiesce
        self._interval = intervals.Interval(time.monotonic())
        self._reported: set[int] = set()

    def is_due(self, trainer: Trainer, arrival: messages.Arrival) -> bool:
        if arrival.iteration.ending == "pending":  # nothing could be exported from it
            return self._needs_cut(trainer, time.monotonic())
        due_step = self.due_step(trainer)
        return (
            not arrival.at_update
            or self.is_needed(trainer)
            or (due_step or math.inf) <= arrival.iteration.number
        )

    def is_needed(self, trainer: Trainer) -> bool:
        """Whether the next step is to end with a snapshot, whichever it is."""
        snapshot, state = self._gate.points[trainer.number].snapshot, trainer.snapshots
        if snapshot is None or self._pressure(trainer) > _SNAPSHOT_AT:
            return True
        if state.warned_at > state.snapshot_time:
            return True
        age = time.monotonic() - state.snapshot_time
        is_timed = self._settings.snapshot_every is None
        return is_timed and (snapshot.step == 0 or age > self.seconds_between(trainer))

    def due_step(self, trainer: Trainer) -> int | None:
        """By --snapshot-every."""
        snapshot, every = self._gate.points[trainer.number].snapshot, self._settings.snapshot_every
        return (snapshot.iteration.number // every + 1) * every if snapshot and every else None

    def warn(self, trainer: Trainer) -> bool:
        """Its GPU may be about to fail. Returns whether its budget allows a snapshot for that."""
        now, state = time.monotonic(), trainer.snapshots
        if is_heeded := now - state.warned_at > intervals.shortest(state.snapshot_seconds):
            state.warned_at = now
        return is_heeded

    def seconds_between(self, trainer: Trainer) -> float:
        return self._interval.seconds(trainer.snapshots.snapshot_seconds, time.monotonic())

    def fits_two(self, trainer: Trainer) -> bool:
        return self._held_bytes(trainer) + trainer.updates.live_bytes <= self._room(trainer)

    def make_room(self, group: Sequence[Trainer]) -> bool:
        """Whether a snapshot fits. The old one stays until the new one is whole, unless both cannot fit."""
        for member in group:
            if member.updates.live_bytes > self._room(member):
                sizes = format_size(member.updates.live_bytes), format_size(self._room(member))
                for each in group:
                    each.snapshots.no_snapshot = (
                        "a snapshot needs {}, and --snapshot-memory and --snapshot-disk leave a rank {}"
                    ).format(*sizes)
                    self.postpone_cut(each, 1.0)
                return False
        for member in group:
            if not self.fits_two(member):
                self._gate.set_snapshot(member.number, None)
        return True

    def report(self, group: Sequence[Trainer], note: Callable[..., None]) -> None:
        """Tells what the group's first snapshot has cost, and where it is."""
        if group[0].number in self._reported:
            return
        snapshots = [each for m in group if (each := self._gate.points[m.number].snapshot) and each.position]
        if len(snapshots) < len(group):
            return
        self._reported.update(member.number for member in group)
        size, on_disk = max(each.saved_bytes for each in snapshots), max(map(bytes_on_disk, snapshots))
        seconds = max(member.snapshots.snapshot_seconds for member in group)
        fits_two = all(map(self.fits_two, group))
        note(
            "first_snapshot",
            ranks=sorted(member.rank for member in group),
            step=snapshots[0].iteration.number,
            bytes=size,
            disk_bytes=on_disk,
            stall_seconds=round(seconds, 3),
            fits_two=fits_two,
        )
        if size >= _WORTH_A_LINE or on_disk or not fits_two:
            where = f"of which {format_size(on_disk)} is on disk" if on_disk else "in host memory"
            line = f"a snapshot is {format_size(size)} a rank, {where}; the first took {seconds:.1f} s"
            if not fits_two:
                line += (
                    ". Two do not fit, so a rank with no replica is unprotected while the next is taken;"
                    " raise --snapshot-memory, or give --spill-dir and --snapshot-disk"
                )
            say(line)

    def complete(self, trainer: Trainer, order: messages.Snapshot) -> messages.Snapshot:
        """Gives an order its share of memory."""
        return dataclasses.replace(order, memory=_share(trainer, trainer.node.snapshot_memory))

    def skip_damage(self, trainer: Trainer, position: int | None) -> bool:
        """Whether its snapshot comes after a damaged record. If so, a point that does not is dropped."""
        held = self._gate.points[trainer.number]
        if position is None or held.snapshot is None or held.snapshot.position <= position:
            return False
        if held.point and held.point.position <= position:
            self._gate.drop_point(trainer.number)
        return True

    def on_opened(self, trainer: Trainer, reply: messages.GateReply) -> None:
        trainer.snapshots.missed_snapshot = False
        if reply.snapshot:
            self.forget_cut(trainer)

    def on_let_through(self, trainer: Trainer, arrival: messages.Arrival) -> None:
        trainer.snapshots.missed_snapshot = self.is_due(trainer, arrival)

    def on_saved(self, trainer: Trainer, saved: messages.Saved) -> None:
        state = trainer.snapshots
        state.snapshot_seconds, state.copied_bytes = saved.seconds, saved.copied_bytes
        state.copy_seconds, state.no_snapshot = saved.copy_seconds, saved.obstacle

    def restart_interval(self, trainer: Trainer) -> None:
        trainer.snapshots.snapshot_time = time.monotonic()

    def on_replayed_snapshot(self) -> None:
        """The more often faults cost steps, the more often snapshots are taken."""
        self._interval.note_failure(time.monotonic())

    def forget_cut(self, trainer: Trainer) -> None:
        """Its proxy no longer looks for one: it takes a snapshot, or it is a new proxy."""
        trainer.snapshots.cut = messages.FindCut(False)

    def postpone_cut(self, trainer: Trainer, wasted: float) -> None:
        trainer.snapshots.next_cut = time.monotonic() + 20 * wasted

    def is_pressed(self, trainer: Trainer) -> bool:
        return bool(trainer.shared.tail - trainer.shared.head > _SNAPSHOT_AT * _budget(trainer))

    def review(self, group: Sequence[Trainer], now: float) -> None:
        """Precondition: the group is not recovering."""
        if any(
            m.number in self._gate.saving or m.validation.is_validating or self._quiesce.holds(m)
            for m in group
        ):
            return
        needed = all(now >= m.snapshots.next_cut for m in group) and any(
            self._needs_cut(m, now) for m in group
        )
        hurried = self._quiesce.is_hurried
        cut = messages.FindCut((needed or hurried) and all(member.alive for member in group), hurried)
        for member in group:
            if member.snapshots.cut != cut:
                member.snapshots.cut = cut
                member.send(cut)
            self.trim(member)

    def _needs_cut(self, trainer: Trainer, now: float) -> bool:
        """For a script with no optimizer steps, or one that is a long way from the next."""
        state, pressure = trainer.snapshots, self._pressure(trainer)
        quiet = now - max(state.snapshot_time, trainer.updates.update_time)
        overdue = pressure > 0 and quiet > self.seconds_between(trainer) and not self._settings.snapshot_every
        return state.missed_snapshot or pressure > _CUT_AT or overdue

    def trim(self, trainer: Trainer) -> None:
        shared, held = trainer.shared, self._gate.points[trainer.number]
        if (
            held.point
            and held.snapshot
            and held.point.position < held.snapshot.position
            and self.is_pressed(trainer)
        ):
            self._gate.drop_point(trainer.number)
        # The last whole step stays for `mulligan log`, while there is room.
        wanted = [shared.needed] if self.is_pressed(trainer) else [shared.needed, shared.previous_step_start]
        held = self._gate.points[trainer.number]
        position = min(wanted + [point.position for point in (held.snapshot, held.point) if point])
        if position - shared.head >= lib.MG_LOG_CHUNK:
            trainer.node.order(orders.Trim(trainer.number, position))

        full = shared.tail - shared.head > _budget(trainer) // 2
        if shared.starved and full and self._is_stuck(trainer):
            # The job comes first: it goes on with less protection, until a snapshot can be taken.
            if held.snapshot:
                trainer.snapshots.no_snapshot = (
                    trainer.snapshots.no_snapshot
                    or "the log outgrew --log-budget or the host's memory before a snapshot could be taken"
                )
                self._gate.set_snapshot(trainer.number, None)
            elif held.point:
                self._gate.drop_point(trainer.number)

    def _is_stuck(self, trainer: Trainer) -> bool:
        """Whether the proxy has run the whole log, and no snapshot is on its way to make room."""
        shared, state, now = trainer.shared, trainer.snapshots, time.monotonic()
        position = shared.head, shared.tail, shared.progress
        held = shared.draining or shared.activity == lib.MG_WAITING
        if position != state.stuck_at or held or shared.dispatched < shared.tail:
            state.stuck_at, state.stuck_since = position, now
            return False
        # A busy device may be waiting for a peer that needs a call for which there is no room.
        patience = 0.0 if shared.activity == lib.MG_IDLE else _STUCK_SECONDS
        return now - state.stuck_since >= patience + 2 * trainer.node.lag

    def _pressure(self, trainer: Trainer) -> float:
        snapshot = self._gate.points[trainer.number].snapshot
        return float((trainer.shared.tail - snapshot.position) / _budget(trainer)) if snapshot else 1.0

    def _held_bytes(self, trainer: Trainer) -> int:
        snapshot = self._gate.points[trainer.number].snapshot
        return snapshot.saved_bytes if snapshot else 0

    def _room(self, trainer: Trainer) -> int:
        return _share(trainer, trainer.node.snapshot_memory + trainer.node.snapshot_disk)


def _budget(trainer: Trainer) -> int:
    return int(min(trainer.log_bytes, trainer.shared.log_limit))


def _share(trainer: Trainer, total: int) -> int:
    return total // max(trainer.node.trainer_count, 1)
