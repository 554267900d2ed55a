"""Validation: replays the step just finished with only what a just-in-time recovery would restore.

It runs between two snapshots and ends by loading the later one, so whatever it finds, the job is unharmed.
"""

from collections.abc import Collection

from mulligan import messages
from mulligan.channel import pointer
from mulligan.points import Block, Point, Seal
from mulligan.pool import chunks
from mulligan.proxy import poison, vendor
from mulligan.proxy.context import Context
from mulligan.proxy.vendor import call, state


def rehearse(context: Context, point: Point, before: Point, after: Point | None, seal: Seal | None) -> None:
    """The agent says each time whether to go on, because every rank must replay or none."""
    while (order := context.loop.reply(messages.RehearseAgain)).control is not None:
        assert after and seal
        context.unsettled = after
        context.strikes.arm(False)
        context.link.send(_replay(context, point, before, seal, order.control))
    settle(context)
    context.strikes.arm(True)


def settle(context: Context) -> None:
    """Puts the true state back on the device. Needs no other rank."""
    if context.unsettled:
        with context.loop.settling():
            context.load_snapshot(context.unsettled)
        context.unsettled = None


def _replay(context: Context, point: Point, before: Point, seal: Seal, control: bool) -> messages.Rehearsed:
    context.rewind(before)
    context.loop.guards = ()
    restored = set(chunks(point.replicated + point.saved))
    dead = [] if control else [chunk for chunk in before.saved if chunk not in restored]
    _fill(context, [Block(each.address, each.bytes) for each in before.objects.segments], poison.FREE)
    _fill(context, dead, poison.DEAD)
    context.snapshots.load(before, None if control else restored)
    context.strikes.during("validation")
    drifts, state.divergences, state.rehearsing = state.drifts, 0, True
    try:
        context.run_to(seal.point.position)
        context.loop.drain()
    finally:
        state.drifts, state.rehearsing = drifts, False
    # A dead block that is merely still alive has kept its poison, and may.
    poisoned = set(before.saved) - restored
    expected = zip(seal.point.replicated + seal.point.saved, seal.sums + seal.point.saved_sums, strict=True)
    compared = {block: wanted for block, wanted in expected if not poisoned.issuperset(chunks([block]))}
    found = zip(compared.items(), context.instruments.checksums(list(compared)), strict=True)
    same_bits = all(
        got == wanted or _is_unwritten(context, seal.point, block, dead) for (block, wanted), got in found
    )
    return messages.Rehearsed(same_bits, not state.divergences)


def _fill(context: Context, blocks: Collection[Block], byte: int) -> None:
    for block in blocks:
        stream = vendor.borrow_stream(context.memory.device_of(block))
        call("cudaMemsetAsync", pointer(block.address), byte, block.bytes, stream)


def _is_unwritten(context: Context, point: Point, block: Block, dead: Collection[Block]) -> bool:
    if block not in point.saved:
        return False
    true = context.private_stores[point.store].read(point.saved, block)
    return poison.is_merely_unwritten(block.address, true, context.instruments.read(block), dead)
