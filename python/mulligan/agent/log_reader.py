"""Reads a trainer's log: for `mulligan log`, and to explain a stall."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mulligan._native import lib
from mulligan.calls import decode
from mulligan.protocol.channel import Channel, DamagedLog

_MOST_CALLS = 20_000
_MOST_BYTES = 64 << 20  # reading holds up the gate
_POINT_TO_POINT = (lib.MG_OP_ncclSend, lib.MG_OP_ncclRecv)


def latest_collectives(
    channel: Channel, names: Mapping[int, str], starts: Iterable[int]
) -> dict[str, dict[int, str]]:
    """By communicator and by their number on it."""
    shared = channel.fields
    end, counts = shared.dispatched, {name: shared.comms[slot].collectives for slot, name in names.items()}
    start = max((at for at in (shared.step_start, *starts) if shared.head <= at <= end), default=end)
    waiting = channel.record(end).op if end < shared.tail else None
    if (waiting == lib.MG_OP_group and shared.issuing) or waiting == lib.MG_OP_comm_split:
        end += channel.record(end).size  # counted already, and waiting for its peers to connect
    found: dict[str, list[str]] = {}
    for position, record in channel.records(start, end):
        if record.op == lib.MG_OP_comm_split:  # it has a number among its parent's collectives
            if (parent := channel.record(position, "comm_split").parent) not in names:
                raise DamagedLog(position, f"there is no communicator {parent}")
            found.setdefault(names[parent], []).append("ncclCommSplit")
        elif record.op == lib.MG_OP_group:
            for member in decode.calls_in(channel, position, record):
                call = decode.typed(member)
                if member.op not in _POINT_TO_POINT and call.comm in names:
                    name = decode.call_name(member).replace("ncclBcast", "ncclBroadcast")
                    found.setdefault(names[call.comm], []).append(f"{name} of {call.bytes} bytes")
    return {name: dict(enumerate(calls, counts[name] - len(calls) + 1)) for name, calls in found.items()}


def _start(channel: Channel, points: Sequence[tuple[int, int]], whole: bool, tail: int) -> tuple[int, int]:
    """A position that is still in the log, and the step that it is in."""
    shared = channel.fields
    step, step_start, previous = shared.iteration, shared.step_start, shared.previous_step_start
    starts = [(step_start, step), (previous, max(step - 1, 0)), *points]
    starts = [start for start in starts if start[0] >= shared.head] or [(shared.dispatched, step)]
    if whole or step_start < shared.head:
        return min((start for start in starts if tail - start[0] <= _MOST_BYTES), default=max(starts))
    # Between steps the running one has hardly begun, and the one before says more.
    begun = any(record.op == lib.MG_OP_launch for _, record in channel.records(step_start, tail))
    return (step_start, step) if begun or previous < shared.head else (previous, max(step - 1, 0))


def read_log(channel: Channel, points: Sequence[tuple[int, int]], whole: bool) -> dict[str, Any]:
    """`points` has the position and step of each recovery point."""
    shared = channel.fields
    start, step = _start(channel, points, whole, shared.tail)
    dispatched, tail = shared.dispatched, shared.tail
    kept: deque[tuple[int, int, int, int]] = deque(maxlen=_MOST_CALLS)
    count = index = 0
    for position, record in channel.records(start, tail):
        if record.op == lib.MG_OP_host_state:
            continue
        if record.op != lib.MG_OP_observed:
            count, index = count + 1, index + 1
        if record.op == lib.MG_OP_update_begin:
            step = channel.record(position, "update_begin").iteration
        kept.append((position, index, step, count))
        if record.op == lib.MG_OP_update_end:
            mark = channel.record(position, "update_end")
            if mark.ending != lib.MG_END_PENDING:
                step, index = mark.iteration + 1, 0
    calls = []
    for position, index, step, _ in kept:
        record = channel.record(position)
        for call in decode.calls_in(channel, position, record):
            slot = call.stream & lib.MG_STREAM_SLOT_MASK
            is_running = call.flags & lib.MG_ON_STREAM and shared.done[slot] < position + record.size
            state = "queued" if position >= dispatched else "running" if is_running else "done"
            place = {"index": index, "position": position, "step": step, "state": state}
            calls.append(place | decode.describe(channel, call))
    return {
        "step": shared.iteration,
        "dispatched": dispatched,
        "logged": tail,
        "truncated": max(kept[0][3] - 1, 0) if kept else 0,
        "calls": calls,
    }
