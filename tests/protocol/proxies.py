"""A model of one proxy and its device: `proxy/gate.py`, `proxy/held_update.py` and `proxy/recovery.py`.

A step is a forward pass, an all-reduce, a loss that is read back, and an update. The whole log is there from
the start, as with a host that runs far ahead. A rank has one all-reduce on its device at a time.
"""

from collections.abc import Iterator
from typing import NamedTuple

from mulligan.protocol import messages

from . import state
from .state import GARBAGE, NO_STORE, Job, Message, Rank, Violation


class Peers(NamedTuple):
    """All that a device can feel of the others."""

    reduced: int
    broken: bool
    aborting: bool
    board: int = 0
    """The round that all places show, if they show the same."""
    is_any_absent: bool = False
    """Only for a check: whether a rank is still on its way to a gate."""


class Move(NamedTuple):
    label: str
    rank: Rank
    faults: int = 0
    give_ups: int = 0


def moves(job: Job, rank: Rank, peers: Peers) -> Iterator[Move]:
    if rank.at == state.DEAD:
        return
    yield from _work(job, rank, peers)
    yield from _faults(job, rank)


def needs_nobody(job: Job, rank: Rank) -> bool:
    """Whether its next move is possible now, and is the same whatever the others do first."""
    # With a board, a freeze hears an arrival that was sent before it, and not one that is sent later.
    races_a_freeze = job.board and (rank.is_still_heard or not rank.frozen)
    if races_a_freeze and rank.at in (state.SECURING, state.SAVING):
        return False
    return (
        rank.at in (state.SECURING, state.UPDATING, state.SAVING)
        or bool(rank.reply)
        or (rank.at == state.READY and rank.step < job.steps)
        or (rank.told_to_abort and rank.at != state.DEAD)
    )


def can_feel_a_freeze(rank: Rank) -> bool:
    """If not, it makes no difference when in a freeze its flag is set."""
    idle = rank.at in (state.DEAD, state.STOPPED, state.PASSED, state.REPORTED, state.RESTORED)
    idle |= rank.at == state.WAITING and not rank.next_round
    return not rank.frozen and (not idle or bool(rank.reply))


def _work(job: Job, rank: Rank, peers: Peers) -> Iterator[Move]:
    # A freeze does not cut these short, and a reply that was sent before it still counts.
    if rank.at == state.SECURING:
        yield Move("secures its private memory and arrives", _arrive(job, rank))
    elif rank.at == state.UPDATING:
        yield Move("updates and seals", _update(job, rank))
    elif rank.at == state.SAVING:
        yield Move("saves a snapshot", _save(rank))
    elif rank.reply:
        yield Move(f"takes {rank.reply}", _take_reply(job, rank))
    elif rank.at == state.READY and rank.step < job.steps:
        # Even if frozen, which allows more than the product does: it may be one batch late in noticing.
        started = rank._replace(at=state.REDUCING, reduced=rank.step + 1, met=max(rank.met, rank.step))
        yield Move(f"starts the all-reduce of step {rank.step}", started)
    elif rank.told_to_abort:
        for weights in _weights_once_drained(job, rank):
            yield Move(f"aborts, drains and reports weights {weights}", _report(job, rank, weights))
    elif rank.frozen:
        return
    elif rank.at == state.REDUCING:
        yield from _reduce(job, rank, peers)
    elif rank.at == state.WAITING and peers.board == rank.next_round != 0:
        if peers.is_any_absent:
            raise Violation("an update begins on the board's word although a rank has not arrived")
        passed = rank._replace(at=state.PASSED, met=rank.step + 1, next_round=0)
        yield Move("sees all on the board and begins its update", passed)
    elif rank.at == state.RESTORING:
        yield Move(f"restores step {rank.order.step}", _restore(rank))
        if rank.order.from_peer and peers.broken:
            yield from _fail(job, rank, "loses the replica that refills it", 0)


def _reduce(job: Job, rank: Rank, peers: Peers) -> Iterator[Move]:
    is_new = rank.step >= rank.delivered
    if peers.aborting:
        raise Violation("garbage from a peer's abort is delivered to the script")
    if peers.reduced > rank.step:
        yield Move(f"{'delivers' if is_new else 'confirms'} loss {rank.step}", _retire(job, rank))
    if peers.broken:
        yield from _fail(job, rank, "sees a peer's failure as a network error", 0)
    if not _update_is_queued(job, rank):
        yield Move("gives up the gate while draining", rank._replace(met=rank.step + 1), give_ups=1)


def _update_is_queued(job: Job, rank: Rank) -> bool:
    return not job.held or rank.met > rank.step


def _retire(job: Job, rank: Rank) -> Rank:
    if rank.weights != rank.step:
        raise Violation("a loss from the wrong weights is delivered to the script")
    done = rank.step + 1
    rank = rank._replace(
        delivered=max(rank.delivered, done),
        caught_up=rank.replaying and done >= rank.delivered,
        weights=done if _update_is_queued(job, rank) else rank.weights,
    )
    if rank.met < done:
        return rank._replace(at=state.SECURING)
    return rank._replace(at=state.READY, step=done, next_round=_round_after(job, rank, updates=1))


def _round_after(job: Job, rank: Rank, updates: int = 0, recoveries: int = 0) -> int:
    """What the real `BoardRounds` leaves of the round that the rank was given."""
    if not rank.next_round:
        return 0
    rounds = job.board_rounds()
    rounds.expect(messages.GateReply(next_round=messages.BoardRound(rank.next_round, 0, ())), 0)
    left = [rounds.take(recoveries) for _ in range(updates + 1)][-1]
    return left.number if left else 0


def _send(rank: Rank, message: Message) -> Rank:
    # The coordinator drops all but a Seal from an old epoch.
    if rank.frozen and not rank.is_still_heard and message.kind != "Seal":
        return rank
    return rank._replace(outbox=(*rank.outbox, message._replace(epoch=rank.epoch)))


def _written(stores: tuple[int, ...], store: int, value: int) -> tuple[int, ...]:
    return (value, stores[1]) if store == 0 else (stores[0], value)


def _write_private(rank: Rank, value: int) -> Rank:
    return rank._replace(private_stores=_written(rank.private_stores, 1 - rank.kept_store, value))


def _write_snapshot(rank: Rank, value: int) -> Rank:
    return rank._replace(snapshot_stores=_written(rank.snapshot_stores, rank.reply.snapshot_store, value))


def _arrive(job: Job, rank: Rank) -> Rank:
    step, store = rank.step + 1, NO_STORE
    if job.just_in_time:
        # Copied before an update that changes it, private memory is not what the point needs.
        rank = _write_private(rank, step if job.skippable or not job.held else GARBAGE)
        store = 1 - rank.kept_store
    round_ = _round_after(job, rank) if job.held and job.just_in_time else 0
    rank = rank._replace(at=state.WAITING, next_round=round_, posted=round_ or rank.posted)
    return _send(rank, Message("Arrival", step, store, rank.weights))


def _take_reply(job: Job, rank: Rank) -> Rank:
    kept_store = 1 - rank.kept_store if rank.reply.opened else rank.kept_store
    rank = rank._replace(met=rank.step + 1, kept_store=kept_store, next_round=rank.reply.next_round)
    return rank._replace(at=state.UPDATING) if job.held else _follow(rank)


def _update(job: Job, rank: Rank) -> Rank:
    step = rank.step + 1
    rank = rank._replace(weights=step if rank.weights == rank.step else GARBAGE)
    if rank.reply.opened:
        if not job.skippable:
            rank = _write_private(rank, step)._replace(kept_store=1 - rank.kept_store)
        rank = _send(rank, Message("Seal", step, rank.kept_store, rank.weights))
    return _follow(rank)


def _follow(rank: Rank) -> Rank:
    if rank.reply.snapshot_store == NO_STORE:
        return rank._replace(at=state.READY, step=rank.step + 1, reply=())
    return rank._replace(at=state.SAVING, step=rank.step + 1)


def _save(rank: Rank) -> Rank:
    saved = Message("Saved", rank.step, rank.reply.snapshot_store, rank.weights)
    return _send(_write_snapshot(rank, rank.weights)._replace(at=state.READY, reply=()), saved)


def _weights_once_drained(job: Job, rank: Rank) -> list[int]:
    if rank.at == state.REDUCING and _update_is_queued(job, rank):
        # Abort is not cancel: the update, if it was dispatched, runs on whatever it finds.
        return [rank.weights, rank.step + 1, GARBAGE]
    if rank.at == state.PASSED:
        return [rank.step + 1]
    if rank.at == state.RESTORING and rank.order.overwrites:
        return sorted({rank.weights, GARBAGE})
    return [rank.weights]


def _halted(rank: Rank, at: str, weights: int) -> Rank:
    """Forgets what a Restore will set again, so that more histories meet in one state."""
    return rank._replace(at=at, weights=weights, step=0, kept_store=0, next_round=0, reply=(), order=())


def _report(job: Job, rank: Rank, weights: int) -> Rank:
    next_round = 0 if rank.at == state.WAITING else _round_after(job, rank, recoveries=1)
    rank = _halted(rank, state.REPORTED, weights)
    rank = rank._replace(next_round=next_round, epoch=rank.node.epoch if rank.node else 0)
    rank = rank._replace(frozen=False, told_to_abort=False, replaying=False, reduced=0)
    return _send(rank, Message("Report", value=weights))


def _restore(rank: Rank) -> Rank:
    step, weights, _, _, kept_store = rank.order
    rank = rank._replace(at=state.RESTORED, step=step, weights=weights, kept_store=kept_store, order=())
    return _send(rank, Message("Restored"))


def _fail(job: Job, rank: Rank, label: str, faults: int) -> Iterator[Move]:
    for weights in _weights_once_drained(job, rank):
        unseen = rank.at == state.RESTORING and rank.order.from_peer and not job.refill_errors_are_seen
        kind = "Failed(unproven)" if unseen else "Failed(nccl)"
        failed = _send(_halted(rank, state.STOPPED, weights), Message(kind))
        yield Move(f"{label}, with weights {weights}", failed, faults)


def _faults(job: Job, rank: Rank) -> Iterator[Move]:
    # A torn store is the worst case: where it does no harm, neither does one that was not yet touched.
    torn, label = rank, "loses its context"
    if (rank.at == state.SECURING and job.just_in_time) or (
        rank.at == state.UPDATING and rank.reply.opened and not job.skippable
    ):
        torn, label = _write_private(rank, GARBAGE), "loses its context and tears a private store"
    elif rank.at == state.SAVING:
        torn, label = _write_snapshot(rank, GARBAGE), "loses its context and tears a snapshot store"
    yield Move(label, _halted(torn, state.DEAD, GARBAGE)._replace(told_to_abort=False), faults=1)

    # While the proxy settles, a network error waits for the next look at the communicators.
    looks = rank.at in (state.READY, state.REDUCING, state.WAITING, state.RESTORING, state.RESTORED)
    if looks and not rank.frozen:
        yield from _fail(job, rank, "has a network error", 1)
