"""The gate and the snapshot commit, as a state machine with no I/O. Ranks are named by trainer number."""

import dataclasses
from collections.abc import Collection, Mapping

from mulligan.protocol.messages import Arrival, GateReply, Snapshot
from mulligan.protocol.points import Frontier, Holdings, Point, Seal, is_consistent

# In a larger group, a rank that is behind is found by the next review and not by every arrival.
_FEW_RANKS = 64


class Gates:
    def __init__(self) -> None:
        self.holdings: dict[int, Holdings] = {}
        self.waiting: dict[int, Arrival] = {}
        self.saving: dict[int, frozenset[int]] = {}
        """For each rank that was told to take a snapshot, all that were told with it."""
        self._saved: dict[int, Point | None] = {}

    def arrive(self, rank: int, arrival: Arrival, group: Collection[int]) -> list[int] | None:
        """None if the group has met. Otherwise the ranks to let through, which would wait for ever."""
        self.waiting[rank] = arrival
        if len(group) > max(len(self.waiting), _FEW_RANKS):
            return []
        counts = {member: self.waiting[member].counts for member in group if member in self.waiting}
        everyone = len(counts) == len(group)
        if everyone and is_consistent(counts.values()):
            return None
        frontier = Frontier(counts.values())
        behind = [member for member, mine in counts.items() if frontier.awaits(mine)]
        return behind or (list(counts) if everyone else [])

    def open(self, group: Collection[int], snapshot: bool) -> Mapping[int, GateReply]:
        """Precondition: the group has met. Its new points count from now, because an update may run."""
        arrivals = {member: self.waiting.pop(member) for member in group}
        opened = all(arrival.point for arrival in arrivals.values())
        replies, everyone = {}, frozenset(group)
        for member, arrival in arrivals.items():
            held = self.holdings[member]
            if opened:
                self.holdings[member] = Holdings(held.snapshot, arrival.point, arrival.inputs, arrival.seal)
            if snapshot:
                self.saving[member] = everyone
            kept = (held.snapshot,) if held.snapshot else ()
            replies[member] = GateReply(opened, Snapshot(kept) if snapshot else None)
        return replies

    def let_through(self, rank: int) -> GateReply:
        """The old point stays. If this rank's update overwrites it, the checksums will say so."""
        del self.waiting[rank]
        return GateReply()

    def seal(self, rank: int, seal: Seal) -> None:
        """Counts even after a freeze: finishing the update is a healthy rank's first duty."""
        held = self.holdings[rank]
        if held.point and held.point.position == seal.point.position:
            self.holdings[rank] = dataclasses.replace(held, point=seal.point, seal=seal)

    def saved(self, rank: int, snapshot: Point | None) -> bool | None:
        """Whether the group's snapshot was committed, once that is known. Until then the old one stands."""
        self._saved[rank] = snapshot
        group = self.saving[rank]
        if not group <= self._saved.keys():
            return None
        snapshots = {member: self._saved.pop(member) for member in group}
        whole = all(snapshots.values())
        for member in group:
            del self.saving[member]
            if whole:
                self.holdings[member] = dataclasses.replace(self.holdings[member], snapshot=snapshots[member])
        return whole

    def freeze(self, group: Collection[int]) -> None:
        """No gate opens and no snapshot commits for what these ranks began before now."""
        for member in group:
            self.waiting.pop(member, None)
            self.saving.pop(member, None)
            self._saved.pop(member, None)
