"""Tells a hung device from a slow rank, and both from a script whose collectives do not match."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from mulligan import orders
from mulligan._native import lib
from mulligan.errors import say
from mulligan.points import is_behind
from mulligan.referee.trainer import Trainer

_LOOK_AFTER_SECONDS = 0.5
_MARGIN = 0.9  # so that a hang has been noticed by the time that the timeout is up

Starts = Callable[[Trainer], Iterable[tuple[int, int]]]


@dataclass
class _Watch:
    progress: int
    since: float
    explanation: str | None = None
    """How the collectives of the group differ, once that has been looked into."""
    excused: bool = False
    explained_at: float = 0.0


def owes_progress(trainer: Trainer) -> bool:
    shared = trainer.shared
    unread = shared.dispatched < shared.tail or shared.served < shared.asked
    return not shared.script_error and (
        shared.activity == lib.MG_BUSY or (shared.activity == lib.MG_IDLE and unread)
    )


def _mismatch(group: Sequence[Trainer], starts_of: Starts) -> tuple[str, bool]:
    """Describes the first collective that the ranks disagree on, and whether waiting cannot cure it."""
    latest = {member: member.latest_collectives(at for at, _ in starts_of(member)) for member in group}
    counts = {member: member.counts() for member in group}
    missing = ""
    for name in sorted({name for calls in latest.values() for name in calls}):
        members = sorted(
            (member for member in group if name in counts[member]), key=lambda member: member.rank
        )
        for number in sorted({number for member in members for number in latest[member].get(name, {})}):
            issued = {m.rank: latest[m][name][number] for m in members if number in latest[m].get(name, {})}
            absent = [member.rank for member in members if counts[member][name].collectives < number]
            parts = [f"rank {rank} is in {call}" for rank, call in issued.items()]
            parts += [f"rank {rank} has not called it" for rank in absent]
            if len(set(issued.values())) > 1:
                return f"collective {number} does not match: {'; '.join(parts)}", True
            if absent and not missing:
                missing = f"collective {number} is incomplete: {'; '.join(parts)}"
    return missing, False


class Stalls:
    def __init__(self, hang_timeout: float, starts_of: Starts, note: Callable[..., None]) -> None:
        self._hang_timeout = _MARGIN * hang_timeout
        self._starts_of, self._note = starts_of, note
        self._watches: dict[int, _Watch] = {}

    def reset(self, trainer: Trainer) -> None:
        self._watches.pop(trainer.number, None)

    def excuse(self, group: Sequence[Trainer], now: float) -> None:
        """This stall came back in a replay. It starts no more recoveries until something moves."""
        for member in group:
            self._watches[member.number] = _Watch(
                member.shared.progress, now - self._hang_timeout, excused=True
            )

    def hung(self, group: Sequence[Trainer], now: float) -> list[Trainer]:
        """The ranks whose lack of progress nothing explains. Also enforces the script's own timeouts."""
        stalled = {}
        for member in group:
            watch = self._watches.get(member.number)
            if watch is None or watch.progress != member.shared.progress or not owes_progress(member):
                watch = self._watches[member.number] = _Watch(member.shared.progress, now)
            if now - watch.since > min(_LOOK_AFTER_SECONDS, self._hang_timeout) + 2 * member.host.lag:
                stalled[member] = watch
        hung, slowed = [], _slowed(group, stalled)
        mismatch, has_exits = None, not all(member.alive for member in group)
        for member, watch in stalled.items():
            if watch.explanation is None and len(group) > 1:
                watch.explanation, hopeless = mismatch = mismatch or _mismatch(group, self._starts_of)
                watch.excused |= hopeless
            if watch.excused or member in slowed:
                self._enforce_timeout(member, group, now - watch.since, has_exits)
                watch.explained_at = now
            elif now - max(watch.since, watch.explained_at) > self._hang_timeout:
                hung.append(member)
        return hung

    def _enforce_timeout(
        self, trainer: Trainer, group: Sequence[Trainer], waited: float, has_exits: bool
    ) -> None:
        """In place of PyTorch's watchdog, which cannot tell a recovery from a mismatch."""
        mine = trainer.counts()
        for slot, join in trainer.communicators.items():
            shared = trainer.shared.comms[slot]
            is_late = 0 < shared.timeout_ms < 1000 * waited
            if shared.error or not (is_late or has_exits):
                continue
            members = [m for m in group if m is not trainer and join.name in m.counts()]
            behind = [m for m in members if m.counts()[join.name].is_behind(mine[join.name])]
            involved = behind or self._watches[trainer.number].excused
            gone = any(not m.alive and m.shared.dispatched == m.shared.tail for m in behind)
            if involved and (gone or is_late):
                explanation = _mismatch(group, self._starts_of)[0] or "a send or a receive has no partner"
                cause = (
                    "waits for a rank that has exited"
                    if gone
                    else f"timed out after {shared.timeout_ms / 1000:g} s"
                )
                say(f"rank {trainer.rank} {cause}: {explanation}. This is no fault of a GPU's.")
                self._note("timeout", ranks=[trainer.rank], reason=explanation)
                trainer.protection.unreplayable = "a collective timed out"
                trainer.host.order(orders.TimeOut(trainer.number, slot))


def _slowed(group: Sequence[Trainer], stalled: Collection[Trainer]) -> set[Trainer]:
    """The stalled ranks that wait, however indirectly, for one that is working or is busy on its host.

    Ranks that only wait for each other are not excused by a third that happens to be idle.
    """
    counts = {member: member.counts() for member in group} if stalled else {}
    causes, left = [member for member in counts if member not in stalled], set(stalled)
    for cause in causes:
        waiting = [member for member in left if is_behind(counts[cause], counts[member])]
        causes += waiting
        left.difference_update(waiting)
    return set(stalled) - left
