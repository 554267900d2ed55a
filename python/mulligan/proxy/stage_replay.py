"""Gets a stage's weights back by a replay from its snapshot, with kept messages in place of the other stages.

Nothing that this replay computes is sent to another stage, or given to the script. It only stands in for the
refill from a replica, and its result is checked in the same way. That check also finds a kept message that is
damaged, and kernels that vary.
"""

from collections import deque
from dataclasses import replace

from mulligan._native import lib
from mulligan.protocol import messages
from mulligan.protocol.points import Point, Seal
from mulligan.proxy.context import Context
from mulligan.proxy.updates import look_ahead, read_map
from mulligan.proxy.vendor import Failure, check, state

_DIFFERS = "a stage that replayed alone did not get the weights that it had"


def go_back(context: Context, order: messages.Restore) -> None:
    """To the snapshot, but with the point's communicators, which the other stages build too."""
    objects = replace(order.start.objects, communicators=order.point.objects.communicators)
    context.rewind(replace(order.start, objects=objects))


def refill(context: Context, order: messages.Restore) -> messages.Restore:
    """Once the snapshot is loaded. Returns the order, with the checksums that it may have lacked."""
    assert order.alone
    point, inputs = order.point, order.alone.inputs
    context.loop.output.mute_kernels()
    state.validating = True
    try:
        private = _replay(context, point, inputs)
    finally:
        state.validating = False
    checksums = context.device_kernels.checksums(point.replicated)
    if inputs is None and checksums != order.checksums:
        raise Failure.unproven(_DIFFERS)
    if inputs is not None:
        if private != context.device_kernels.checksums(point.saved):
            raise Failure.unproven("the interrupted optimizer step changes memory that is not replicated")
        context.link.send(Seal(point, checksums, False))
    context.rewind(point)
    return replace(order, checksums=checksums)


def _replay(context: Context, point: Point, inputs: int | None) -> tuple[int, ...] | None:
    """If `inputs` is given, returns the checksums of private memory as the last update found it."""
    groups, private = deque(context.kept_messages.between(state.cursor, point.position)), None
    while state.cursor < point.position:
        if groups and groups[0][0] == state.cursor:
            for message in groups.popleft()[1]:
                check(lib.mg_put_message(message))
            lib.mg_advance()
        elif (
            context.loop.run(groups[0][0] if groups else point.position, lib.MG_UNTIL_LIMIT) == lib.MG_MANUAL
        ):
            is_begin = context.channel.record(state.cursor).op == lib.MG_OP_update_begin
            if is_begin and inputs is not None and context.step == point.step - 1:
                private = _check_inputs(context, point, inputs)
            context.apply()
    context.loop.drain()
    return private


def _check_inputs(context: Context, point: Point, inputs: int) -> tuple[int, ...]:
    """The rank failed inside this update, so the last checksums that it has are of what that reads."""
    context.loop.drain()
    update, checksums = look_ahead(context.loop), context.device_kernels.checksums
    for segment in update.allocated:
        context.memory.map(segment)
    memory_map = read_map(context.channel, update.end, point.objects)
    assert memory_map
    shape = lib.mg_update_shape(state.cursor, point.position)
    if memory_map.inputs_checksum(shape, checksums(point.replicated), checksums(memory_map.inputs)) != inputs:
        raise Failure.unproven(_DIFFERS)
    return checksums(point.saved)
