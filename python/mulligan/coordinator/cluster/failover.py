"""How a coordinator takes over from one that has died, from what the agents have kept."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from mulligan.coordinator.cluster.leases import LeasingReferee
from mulligan.coordinator.cluster.remote import RemoteHost, RemoteTrainer
from mulligan.coordinator.recovery.recoveries import Recoveries
from mulligan.errors import MulliganError
from mulligan.protocol import orders
from mulligan.protocol.cluster_messages import Attached
from mulligan.protocol.points import Holdings, Point, is_consistent
from mulligan.protocol.trainer import Trainer


def take_over(referee: LeasingReferee, recoveries: Recoveries, seats: Sequence[RemoteHost]) -> None:
    """Ranks under a lease just go on. Any others may wait for an answer that is lost, and so are replayed."""
    known = {each.number: each for host in seats for each in host.hello.trainers}
    leased, lost = list[Trainer](), list[Trainer]()
    for group in referee.groups():
        if not any(member.number in known for member in group):
            continue  # they have attached since
        kept = [known[member.number] for member in group if member.number in known]
        for each, snapshot in zip(kept, _snapshots(kept), strict=True):
            referee.gates.holdings[each.number] = Holdings(snapshot)
        leases = {each.lease for each in kept}
        if len(kept) == len(group) and len(leases) == 1 and 0 not in leases:
            leased += group
        elif any(each.ended is None for each in kept):
            lost += group
    referee.take_over(leased)
    for each in known.values():
        if each.ended:
            referee.hear(referee.trainers[each.number], 0, each.ended)
    if lost:
        recoveries.relaunch_soon(lost, "the return of the coordinator")


def adopt(referee: LeasingReferee, host: RemoteHost) -> None:
    for each in host.hello.trainers:
        standing = replace(each.standing, holdings=Holdings(each.standing.holdings.snapshot))
        referee.admit(RemoteTrainer(host, each, referee.gates), standing)


async def clear(host: RemoteHost) -> None:
    with contextlib.suppress(MulliganError):
        await host.ask(orders.Clear())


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
