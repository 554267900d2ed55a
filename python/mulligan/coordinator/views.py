"""What `mulligan status` and `mulligan log` show."""

from collections import deque
from typing import Any

from mulligan._native import lib
from mulligan.agent.node import Node
from mulligan.agent.trainer import Trainer
from mulligan.calls import decode
from mulligan.coordinator import planner
from mulligan.machine import Machine
from mulligan.pool import bytes_on_disk

_MOST_CALLS = 20_000
_MOST_BYTES = 64 << 20  # reading holds up the gate


def protection_of(node: Node, trainer: Trainer) -> tuple[str, str]:
    """The source that would serve if this rank lost its GPU context now, and why it is not a replica."""
    group, holdings = node.group_of([trainer]), node.gates.holdings
    for member in group:
        if member.protection.unreplayable:
            return "none", f"on rank {member.rank}, {member.protection.unreplayable}"
    reason = next((text for m in group if (text := m.protection.barred)), "")
    points = {member: point for member in group if (point := holdings[member.number].point)}
    if not reason and len(points) == len(group):
        held = {member.number: holdings[member.number] for member in group}
        moved_on = [member.number for member, point in points.items() if member.shared.step > point.step]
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


def lapse_of(node: Node, trainer: Trainer) -> str:
    """Why the rank has no source, if that is for want of a snapshot that cannot be taken."""
    protections = [member.protection for member in node.group_of([trainer])]
    if any(each.unreplayable for each in protections) or not any(each.no_snapshot for each in protections):
        return ""
    protection, reason = protection_of(node, trainer)
    return reason if protection == "none" else ""


def rank_status(node: Node, machine: Machine, trainer: Trainer) -> dict[str, Any]:
    shared, held = trainer.shared, node.gates.holdings[trainer.number]
    protection, reason = protection_of(node, trainer)
    return {
        "rank": trainer.rank,
        "step": shared.step,
        "gpu": trainer.gpus_in_use[0],
        "gpu_uuid": machine.gpus[trainer.gpus_in_use[0]],
        "trainer_pid": trainer.pid,
        "proxy_pid": trainer.proxy.pid if trainer.proxy else 0,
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
        "snapshot_interval_seconds": node.keeper.seconds_between(trainer),
        "snapshot_step": held.snapshot.step if held.snapshot else None,
    }


def _start(node: Node, trainer: Trainer, whole: bool, tail: int) -> tuple[int, int]:
    """A position that is still in the log, and the step that it is in."""
    shared, held = trainer.shared, node.gates.holdings[trainer.number]
    step, step_start, previous = shared.step, shared.step_start, shared.previous_step_start
    starts = [(step_start, step), (previous, max(step - 1, 0))]
    starts += [(point.position, point.step) for point in (held.point, held.snapshot) if point]
    starts = [start for start in starts if start[0] >= shared.head] or [(shared.dispatched, step)]
    if whole or step_start < shared.head:
        return min((start for start in starts if tail - start[0] <= _MOST_BYTES), default=max(starts))
    # Between steps the running one has hardly begun, and the one before says more.
    begun = any(record.op == lib.MG_OP_launch for _, record in trainer.channel.records(step_start, tail))
    return (step_start, step) if begun or previous < shared.head else (previous, max(step - 1, 0))


def read_log(node: Node, trainer: Trainer, whole: bool) -> dict[str, Any]:
    shared, channel = trainer.shared, trainer.channel
    start, step = _start(node, trainer, whole, shared.tail)
    dispatched, tail = shared.dispatched, shared.tail
    kept: deque[tuple[int, int, int, int]] = deque(maxlen=_MOST_CALLS)
    count = index = 0
    for position, record in channel.records(start, tail):
        if record.op != lib.MG_OP_observed:
            count, index = count + 1, index + 1
        kept.append((position, index, step, count))
        if record.op == lib.MG_OP_update_end:
            step, index = channel.record(position, "update_end").step + 1, 0
    calls = []
    for position, index, step, _ in kept:
        record = channel.record(position)
        for call in decode.calls_in(channel, position, record):
            running = (
                call.flags & lib.MG_ON_STREAM
                and shared.done[call.stream & lib.MG_STREAM_SLOT_MASK] < position + record.size
            )
            state = "queued" if position >= dispatched else "running" if running else "done"
            calls.append(
                {
                    "index": index,
                    "position": position,
                    "step": step,
                    "state": state,
                    **decode.describe(channel, call),
                }
            )
    return {
        "rank": trainer.rank,
        "step": shared.step,
        "dispatched": dispatched,
        "logged": tail,
        "truncated": max(kept[0][3] - 1, 0) if kept else 0,
        "calls": calls,
    }
