"""Gets the newest state of frozen ranks into host memory, for the checkpoint with which a job ends.

Weights that some GPU still holds are copied out. Any others are made again by a replay from the snapshot, up
to the end of the last step. For that, a rank whose GPU is lost borrows room on another's.
"""

from mulligan.coordinator.checkpointing.contents import Rescued
from mulligan.coordinator.recovery import host_copies
from mulligan.coordinator.recovery.incident import Incident, Reports
from mulligan.coordinator.recovery.planner import Plan
from mulligan.coordinator.recovery.replies import Replies
from mulligan.protocol import messages, orders
from mulligan.protocol.points import Point


def with_blanks(incident: Incident, reports: Reports) -> Reports:
    """Of the incident's group. A rank with no GPU holds nothing."""
    return {
        member: reports[member]
        if member not in incident.without_gpu
        else messages.Report((None,) * len((member.points.point or Point()).replicated))
        for member in incident.group
    }


def needs_replay(incident: Incident, plan: Plan) -> bool:
    """Whether one could give the end of a later step than the plan's points."""
    group, reached = incident.group, [member.shared.iteration for member in incident.group]
    points = [restore.point.iteration for restore in plan.restores.values()]
    if not plan.from_snapshot and all(p.number == max(reached) and p.ending != "pending" for p in points):
        return False
    if incident.why_unrecoverable or incident.why_no_more_tries or any(m.unreplayable for m in group):
        return False
    return all((snapshot := m.points.snapshot) and snapshot.iteration.number < min(reached) for m in group)


async def replay(incident: Incident, replies: Replies) -> Rescued:
    """Once every rank has been told to restore its snapshot."""
    await replies.gather(incident, messages.Restored)
    step = min(member.shared.iteration for member in incident.group)
    for member in incident.group:
        member.send(messages.ReplayTo(step, host_copies.beside_snapshot(member)))
    copies = await replies.gather(incident, messages.CopiedOut)
    return {member: orders.Rescued(replayed=copy.saved) for member, copy in copies.items()}
