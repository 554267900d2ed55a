"""What `mulligan status` shows."""

from typing import Any

from mulligan.coordinator.recovery import planner
from mulligan.coordinator.referee import Referee
from mulligan.protocol.pool import bytes_on_disk
from mulligan.protocol.trainer import Trainer


def protection_of(referee: Referee, trainer: Trainer) -> tuple[str, str]:
    """The source that would serve if this rank lost its GPU context now, and why it is not a replica."""
    group, holdings = referee.group_of([trainer]), referee.gates.holdings
    for member in group:
        if member.protection.unreplayable:
            return "none", f"on rank {member.rank}, {member.protection.unreplayable}"
    reason = next((text for m in group if (text := m.protection.barred)), "")
    points = {member: point for member in group if (point := holdings[member.number].point)}
    if not reason and len(points) == len(group):
        held = {member.number: holdings[member.number] for member in group}
        moved_on = [member.number for member in group if referee.has_moved_on(member)]
        if planner.has_replica(held, moved_on, trainer.number):
            caveat = trainer.protection.reason
            return "peer", caveat and f"but not during an optimizer step: {caveat}"
        if planner.has_replica(held, (), trainer.number):
            reason = "some ranks have taken an optimizer step without the others"
        else:
            reason = "no other rank holds the same weights and optimizer state"
    reason = reason or next((text for m in (trainer, *group) if (text := m.protection.reason)), "")
    if all(holdings[member.number].snapshot for member in group):
        return "memory", reason
    missing = next((text for m in group if (text := m.protection.no_snapshot)), "a snapshot is being taken")
    return "none", f"{reason}, and {missing}"


def lapse_of(referee: Referee, trainer: Trainer) -> str:
    """Why the rank has no source, if that is for want of a snapshot that cannot be taken."""
    protections = [member.protection for member in referee.group_of([trainer])]
    if any(each.unreplayable for each in protections) or not any(each.no_snapshot for each in protections):
        return ""
    protection, reason = protection_of(referee, trainer)
    return reason if protection == "none" else ""


def ranks_status(referee: Referee) -> list[dict[str, Any]]:
    known: dict[object, tuple[str, str]] = {}
    ranks = []
    for trainer in sorted(referee.trainers.values(), key=lambda trainer: trainer.rank):
        held, first = referee.gates.holdings[trainer.number], referee.group_of([trainer])[0]
        # Replicas have one answer, and finding it takes a plan for all ranks.
        likeness = first, held.inputs, held.seal and held.seal.sums, trainer.protection.reason
        if (key := (likeness, referee.has_moved_on(trainer))) not in known:
            known[key] = protection_of(referee, trainer)
        ranks.append(_rank_status(referee, trainer, *known[key]))
    return ranks


def _rank_status(referee: Referee, trainer: Trainer, protection: str, reason: str) -> dict[str, Any]:
    shared, held = trainer.shared, referee.gates.holdings[trainer.number]
    return {
        "rank": trainer.rank,
        "node": trainer.host.name,
        "step": shared.iteration,
        "gpu": trainer.gpus_in_use[0],
        "gpu_uuid": trainer.host.uuids[trainer.gpus_in_use[0]],
        "trainer_pid": trainer.pid,
        "proxy_pid": trainer.proxy_pid,
        "protection": protection,
        "protection_reason": reason,
        "slowness": trainer.protection.slowness,
        "calls": shared.calls,
        "round_trips": shared.round_trips,
        "log_bytes": shared.tail - shared.head,
        "private_bytes": held.point.saved_bytes if held.point else 0,
        "snapshot_bytes": held.snapshot.saved_bytes if held.snapshot else 0,
        "snapshot_disk_bytes": bytes_on_disk(held.snapshot) if held.snapshot else 0,
        "snapshot_copied_bytes": trainer.protection.copied_bytes,
        "snapshot_seconds": trainer.protection.copy_seconds,
        "snapshot_stall_seconds": trainer.protection.snapshot_seconds,
        "snapshot_interval_seconds": referee.snapshot_policy.seconds_between(trainer),
        "snapshot_step": held.snapshot.iteration.number if held.snapshot else None,
    }
