"""Makes recovery points: holds each update until every rank has arrived, and takes snapshots.

The gate is here and not on the device, because work that is queued behind an aborted collective runs anyway.
"""

import dataclasses

from mulligan import messages
from mulligan._native import lib
from mulligan.memory import MIB, format_size
from mulligan.points import Block, Objects, Point, Seal
from mulligan.proxy import rehearsal
from mulligan.proxy.context import Context
from mulligan.proxy.updates import MemoryMap, Update, look_ahead, read_map, read_state
from mulligan.proxy.vendor import state

PRIVATE_LIMIT = 256 * MIB
"""A copy of more than this, every step, would cost more than it saves."""


class Gate:
    def __init__(self, context: Context) -> None:
        self._context, self._loop = context, context.loop
        self.cut = messages.FindCut(False)
        self._just_in_time = True
        self._given_up = False
        self._obstacle = ""
        self._unskippable_until = 0
        context.loop.handlers[messages.FindCut] = self._find_cut
        context.loop.handlers[messages.GiveUp] = self._give_up

    def at_begin(self) -> None:
        """The cursor is at an update's begin mark."""
        self._context.snapshots.finish()
        if state.cursor < state.channel.reached or not self._wants_point():
            self._context.apply()
            return
        update = Update(obstacle="the optimizer step changes memory that is not replicated")
        if self._context.step >= self._unskippable_until:
            update = look_ahead(self._loop)
        self._obstacle = update.obstacle
        if update.obstacle:
            # Queued behind a collective that is then aborted, it would ruin the weights that a peer needs.
            self._drain()
            self._context.apply()
        else:
            self._hold(update)

    def at_end(self) -> None:
        """The cursor is at the end mark of an update that was not held. The point comes after it."""
        mark = state.cursor
        self._context.snapshots.finish()
        self._context.apply()
        if state.cursor <= state.channel.met:
            return
        if not self._drain():
            state.channel.met = state.cursor
            return
        objects = self._context.objects()
        memory_map = read_map(self._context.channel, mark, objects)
        point, reason = self._secure(self._here(objects), memory_map)
        seal = Seal(point, self._context.instruments.checksums(point.replicated), False) if point else None
        arrival = self._arrival(objects, memory_map, True, self._context.step)
        verdict = self._meet(
            dataclasses.replace(arrival, point=point, seal=seal, reason=reason or self._obstacle),
            state.cursor,
        )
        self._follow(verdict, memory_map, seal)

    def at_cut(self) -> None:
        self._context.snapshots.finish()
        if self._drain():
            arrival = self._arrival(self._context.objects(), None, False, self._context.step)
            self._follow(self._meet(arrival, state.channel.met), None, None)

    def _hold(self, update: Update) -> None:
        context = self._context
        end = update.end + context.channel.record(update.end).size
        verdict, point, memory_map = messages.Verdict(), None, None
        if self._drain():
            for segment in update.allocated:
                context.memory.map(segment)
            objects, calls = context.objects(update.allocated), state.calls + update.calls
            memory_map = read_map(context.channel, update.end, objects)
            step = context.channel.record(update.end, "update_end").step + 1
            point = Point(end, calls, step, calls, objects, tensors=read_state(context.channel, update.end))
            point, reason = self._secure(point, memory_map)
            inputs = None
            if point and memory_map:
                inputs = hash(
                    (memory_map.settings, context.instruments.checksums(point.replicated + memory_map.inputs))
                )
            arrival = self._arrival(objects, memory_map, True, step)
            verdict = self._meet(dataclasses.replace(arrival, point=point, inputs=inputs, reason=reason), end)
        state.channel.met = end
        context.apply()
        context.strikes.begin_update(update.calls - 2)
        if not verdict.opened and verdict.snapshot is None:
            return
        # Once one rank may have overwritten the old weights, every healthy rank must reach the new ones.
        with self._loop.settling():
            context.run_to(end)
            self._loop.drain()
            seal = self._seal(point) if point and verdict.opened else None
        self._follow(verdict, memory_map, seal)

    def _seal(self, point: Point) -> Seal:
        sums = self._context.instruments.checksums(point.replicated + point.saved)
        replicated, saved = sums[: len(point.replicated)], sums[len(point.replicated) :]
        skippable = saved == point.saved_sums
        if not skippable:
            point = self._save_private(point)
            self._context.kept_store = point.store
            # The first update makes its state, and that alone can look like a change.
            self._unskippable_until = 2 * point.step if point.step > 1 else 0
        seal = Seal(point, replicated, skippable)
        self._context.link.send(seal)
        return seal

    def _wants_point(self) -> bool:
        return self._just_in_time and self._context.communicators.has_peers

    def _here(self, objects: Objects) -> Point:
        context = self._context
        here = Point(state.cursor, state.calls, context.step, context.step_calls, objects)
        return dataclasses.replace(here, guarded=self._loop.guards, tensors=context.tensors)

    def _secure(self, point: Point, memory_map: MemoryMap | None) -> tuple[Point | None, str]:
        if not self._wants_point():
            return None, "" if not self._just_in_time else "no other rank holds the same state"
        if memory_map is None:
            return None, "another thread kept using the GPU while live memory was being listed"
        if not memory_map.replicated:
            return None, "the optimizer step is inside a CUDA graph, or its weights are not on the GPU"
        guarded = tuple(sorted({*memory_map.guarded, *self._loop.guards}))
        point = dataclasses.replace(
            point, saved=memory_map.private, replicated=memory_map.replicated, guarded=guarded
        )
        if point.saved_bytes > PRIVATE_LIMIT:
            sizes = format_size(point.saved_bytes), format_size(PRIVATE_LIMIT)
            return None, "{} of live memory is neither replicated nor dead, which is over {}".format(*sizes)
        return self._save_private(point), ""

    def _save_private(self, point: Point) -> Point:
        store = 1 - self._context.kept_store
        self._context.private_stores[store].save(point.saved)
        return dataclasses.replace(
            point, store=store, saved_sums=self._context.instruments.checksums(point.saved)
        )

    def _live(self, objects: Objects, memory_map: MemoryMap | None) -> tuple[Block, ...]:
        return memory_map.live if memory_map else tuple(Block(s.address, s.bytes) for s in objects.segments)

    def _arrival(
        self, objects: Objects, memory_map: MemoryMap | None, at_update: bool, step: int
    ) -> messages.Arrival:
        live_bytes = sum(block.bytes for block in self._live(objects, memory_map))
        return messages.Arrival(objects.counts, step, live_bytes, at_update)

    def _drain(self) -> bool:
        """False if the agent would rather have this rank go on."""
        self._given_up = False
        state.channel.draining = 1
        try:
            while self._loop.run(state.cursor, lib.MG_UNTIL_DRAINED | lib.MG_SERVE_EARLY) != lib.MG_DONE:
                if self._given_up:
                    return False
        finally:
            state.channel.draining = 0
        return True

    def _meet(self, arrival: messages.Arrival, position: int) -> messages.Verdict:
        self._context.link.send(arrival)
        verdict = self._loop.reply(messages.Verdict, lib.MG_SERVE_EARLY)
        state.channel.met = position
        self._just_in_time = verdict.just_in_time
        if verdict.opened and arrival.point:
            self._context.kept_store = arrival.point.store
        return verdict

    def _follow(self, verdict: messages.Verdict, memory_map: MemoryMap | None, seal: Seal | None) -> None:
        if verdict.snapshot is None:
            return
        self.cut = messages.FindCut(False)
        context, objects = self._context, self._context.objects()
        live, resting = self._live(objects, memory_map), memory_map.replicated if memory_map else ()
        snapshot = context.snapshots.take(self._here(objects), live, resting, verdict.snapshot)
        if verdict.rehearse_from:
            rehearsal.rehearse(context, *verdict.rehearse_from, snapshot, seal)
        if verdict.snapshot.hold:
            self._loop.reply(messages.Proceed)

    def _find_cut(self, message: messages.FindCut) -> None:
        self.cut = message

    def _give_up(self, _: messages.GiveUp) -> None:
        self._given_up = True
