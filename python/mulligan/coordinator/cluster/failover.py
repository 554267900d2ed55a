"""How a coordinator takes over from one that has died, from what the agents have kept."""

from collections.abc import Mapping, Sequence

from mulligan.coordinator.ranks import Ranks
from mulligan.protocol.cluster_messages import Attached
from mulligan.protocol.gate import is_consistent
from mulligan.protocol.points import Point, RecoveryPoints
from mulligan.protocol.trainer import Trainer


def take_over(ranks: Ranks, known: Mapping[int, Attached]) -> tuple[list[Trainer], list[Trainer]]:
    """Returns the ranks under a lease, which just go on, and those that must be replayed.

    Any rank that is not under a lease may be waiting for a reply that is lost.
    """
    leased, lost = list[Trainer](), list[Trainer]()
    for group in ranks.groups():
        if not any(member.number in known for member in group):
            continue  # they have attached since
        kept = [known[member.number] for member in group if member.number in known]
        for each, snapshot in zip(kept, _snapshots(kept), strict=True):
            ranks.set_points(ranks[each.number], RecoveryPoints(snapshot))
        leases = {each.lease for each in kept}
        if len(kept) == len(group) and len(leases) == 1 and 0 not in leases:
            leased += group
        elif any(each.ended is None for each in kept):
            lost += group
    return leased, lost


def _snapshots(kept: Sequence[Attached]) -> list[Point | None]:
    """It may have died while it was telling the agents of a commit. Then all have offered that snapshot."""
    confirmed = [each.standing.holdings.snapshot for each in kept]
    if _are_one(confirmed):
        return confirmed
    offered = [each.offered for each in kept]
    is_committed = any(
        one and other and one.position == other.position
        for one, other in zip(confirmed, offered, strict=True)
    )
    return offered if is_committed and all(confirmed) and _are_one(offered) else [None] * len(kept)


def _are_one(snapshots: Sequence[Point | None]) -> bool:
    return all(snapshots) and is_consistent(each.objects.counts for each in snapshots if each)
