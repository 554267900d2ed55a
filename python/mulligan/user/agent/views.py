"""How well each rank is protected, for `mulligan status`."""

from typing import Any

from mulligan.job.machine import Machine
from mulligan.user.agent.ranks import Rank, Ranks

_CHANGED_OUTSIDE = "the step changes replicated state outside the update, so only periodic checkpoints hold"
_CHANGES_PRIVATE = "the update changes private state, so a fault inside it needs a periodic checkpoint"


def of_ranks(ranks: Ranks, machine: Machine, has_checkpoint: bool) -> list[dict[str, Any]]:
    views = []
    for number, rank in sorted(ranks.items()):
        has_replica = bool(ranks.replicas_of(rank))
        record = rank.record
        private = record.passed.private if record.passed else b""
        lack = "no other rank has the same checksums" if record.passed else "it has not finished a step yet"
        views.append(
            {
                "rank": number,
                "step": rank.step or 0,
                "gpu": machine.gpus.index(rank.gpu) if rank.gpu in machine.gpus else -1,
                "gpu_uuid": rank.gpu,
                "trainer_pid": rank.connection.pid,
                "proxy_pid": 0,
                "protection": "peer" if has_replica else "disk" if has_checkpoint else "none",
                "protection_reason": _flaw(rank) or ("" if has_replica else lack),
                "private_bytes": len(private),
            }
        )
    return views


def flaw_of(ranks: Ranks) -> str | None:
    """What the script could do better."""
    return next(filter(None, map(_flaw, ranks.values())), None)


def _flaw(rank: Rank) -> str | None:
    if rank.record.passed and rank.record.passed.inputs is None:
        return _CHANGED_OUTSIDE
    return _CHANGES_PRIVATE if rank.record.update_changes_private else None
