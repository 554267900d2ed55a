"""Makes recovery points: holds each update until every rank has arrived, and takes snapshots.

The gate is here and not on the device, because work that is queued behind an aborted collective runs anyway.
Whatever can be worked out, queued or sent before the device is idle is, because an idle device is the cost.
"""

import dataclasses

from mulligan._native import lib
from mulligan.host.memory import MIB, format_size
from mulligan.protocol import messages
from mulligan.protocol.points import Block, Iteration, Objects, Point, Seal
from mulligan.proxy import validation
from mulligan.proxy.board import Board
from mulligan.proxy.context import Context
from mulligan.proxy.loop import END
from mulligan.proxy.update_checksums import UpdateChecksums
from mulligan.proxy.updates import MemoryMap, Update, look_ahead, read_map, read_state
from mulligan.proxy.vendor import state

PRIVATE_LIMIT = 256 * MIB
"""A copy of more than this, every step, would cost more than it saves."""


class Gate:
    def __init__(self, context: Context, board: int) -> None:
        self._context, self._loop, self._weight_monitor = context, context.loop, context.weight_monitor
        self.cut = messages.FindCut(False)
        self._just_in_time = True
        self._given_up = False
        self._obstacle = ""
        self._unskippable_until = 0
        self._may_hurry = False
        """Whether a fault between the last update and its seal would have cost nothing."""
        self._board, self._update_checksums = Board(context.loop, board), UpdateChecksums(context)
        self._is_steady = False
        """The last gate's own work has finished, so its buffers exist and are free."""
        context.loop.handlers[messages.FindCut] = self._find_cut
        context.loop.handlers[messages.GiveUp] = self._give_up

    def at_begin(self) -> None:
        """The cursor is at an update's begin mark."""
        self._board.begin()
        self._context.snapshots.finish()
        self._context.injector.end_glitch()
        if state.cursor < self._weight_monitor.thorough_until:
            self._context.reinspect()
            return
        if state.cursor < state.channel.reached or not self._wants_point():
            if self._weight_monitor.has_baseline and state.cursor >= state.channel.reached:
                self._inspect_before()
            self._context.apply()
            return
        update = Update(obstacle="the optimizer step changes memory that is not replicated")
        if self._context.step >= self._unskippable_until:
            update = look_ahead(self._loop)
        self._obstacle = update.obstacle
        if update.obstacle:
            # Queued behind a collective that is then aborted, it would ruin the weights that a peer needs.
            self._inspect_before()
            self._context.apply()
        else:
            self._hold(update)

    def _inspect_before(self) -> None:
        """Before an update that is not held. If that reads anything back, `at_export` comes first."""
        if not self._context.communicators.has_peers:
            self._weight_monitor.queue_before(self._context.step)
        elif self._drain():
            self._weight_monitor.before_update(self._context.step)
        state.stops_any_read = self._weight_monitor.has_baseline

    def at_end(self) -> None:
        """The cursor is at the end mark of an update that was not held. The point comes after it."""
        context, mark, step = self._context, state.cursor, self._context.step
        context.snapshots.finish()
        if mark < self._weight_monitor.thorough_until:
            context.reinspect()
            return
        context.apply()
        if state.cursor < state.channel.met:
            return
        objects = context.objects()
        memory_map = read_map(context.channel, mark, objects)
        here = self._here(objects)
        point, reason = self._choose(here, memory_map)
        if state.cursor == state.channel.met:
            if state.cursor != context.point_to_renew or not (point and memory_map):
                self._inspect_after(step, memory_map, self._weight_monitor.is_on and self._drain(step))
            elif self._drain(step):
                context.link.send(self._seal_after(step, point, memory_map))
                context.kept_store = point.store
            else:
                self._inspect_after(step, memory_map, False)
            return
        arrival = self._arrival(
            objects, memory_map, True, context.step, here.iteration, reason or self._obstacle
        )
        if not context.communicators.has_peers:
            self._end_alone(step, arrival, here, memory_map)
            return
        seal = None
        if not self._drain(step):
            self._inspect_after(step, memory_map, False)
            state.channel.met = state.cursor
            return
        if point and memory_map:
            seal = self._seal_after(step, point, memory_map)
            point = seal.point
        else:
            self._inspect_after(step, memory_map, True)
        context.link.send(dataclasses.replace(arrival, point=point, seal=seal))
        self._follow(self._await_reply(point, state.cursor), here, memory_map, seal)

    def _seal_after(self, step: int, point: Point, memory_map: MemoryMap) -> Seal:
        """The update has run, and the device is idle."""
        self._copy_private(point)
        sums, saved_sums = self._weight_monitor.after_update(step, memory_map)
        return Seal(dataclasses.replace(point, saved_sums=saved_sums), sums, False)

    def _end_alone(
        self, step: int, arrival: messages.Arrival, here: Point, memory_map: MemoryMap | None
    ) -> None:
        """It waits for nobody, so the verdict can travel while the device runs the update."""
        weight_monitor, inspected = self._weight_monitor, memory_map if self._weight_monitor.is_on else None
        if inspected:
            self._await_own_work()
            arrival = dataclasses.replace(arrival, mark=weight_monitor.findings(step))
            weight_monitor.queue_after(inspected)
        self._context.link.send(arrival)
        if self._drain(step) and inspected:
            weight_monitor.read_after(step, inspected)
        else:
            self._inspect_after(step, memory_map, False)
        self._follow(self._await_reply(None, state.cursor), here, memory_map, None)

    def _await_own_work(self) -> None:
        while self._loop.run(state.cursor, lib.MG_UNTIL_SERVICED | lib.MG_SERVE_EARLY) != lib.MG_DONE:
            pass

    def _inspect_after(self, step: int, memory_map: MemoryMap | None, wanted: bool) -> None:
        if memory_map and wanted and self._weight_monitor.is_on:
            self._weight_monitor.after_update(step, memory_map)
        else:
            self._weight_monitor.rest(
                memory_map.replicated if memory_map else self._weight_monitor.blocks, None
            )

    def at_cut(self) -> None:
        context = self._context
        context.snapshots.finish()
        if self._drain():
            here = self._here(context.objects())
            arrival = self._arrival(here.objects, None, False, here.step, here.iteration)
            context.link.send(dataclasses.replace(arrival, mark=self._weight_monitor.look(here.step)))
            self._follow(self._await_reply(None, state.channel.met), here, None, None)

    def at_export(self) -> None:
        """The cursor is at the first read of the weights since an update, or at the first read inside one."""
        is_inside, state.stops_any_read, state.has_exported = state.stops_any_read, False, True
        if is_inside:
            self._await_own_work()
        elif not self._drain():
            return
        mark = self._weight_monitor.look(self._context.step)
        if mark.changed or not is_inside:  # they may be going to a file
            self._context.link.send(messages.WeightsRead(mark))
            self._loop.reply(messages.Proceed, lib.MG_SERVE_EARLY)

    def _hold(self, update: Update) -> None:
        context = self._context
        mark = context.channel.record(update.end, "update_end")
        end, calls = update.end + mark.record.size, state.calls + update.calls
        for segment in update.allocated:
            context.memory.map(segment)
        objects = context.objects(update.allocated)
        memory_map = read_map(context.channel, update.end, objects)
        tensors, iteration = read_state(context.channel, update.end), context.iteration_after(mark, calls)
        point, reason = self._choose(
            Point(end, calls, mark.step + 1, calls, objects, tensors=tensors, iteration=iteration), memory_map
        )
        arrival = self._arrival(objects, memory_map, True, mark.step + 1, iteration, reason)
        is_odd = False
        if point and memory_map:
            point, is_odd = self._secure(dataclasses.replace(arrival, point=point), point, memory_map)
            arrived = point is not None
        elif arrived := self._drain():
            self._weight_monitor.before_update(mark.step)
            found_first = self._weight_monitor.findings(mark.step) if memory_map else None
            context.link.send(dataclasses.replace(arrival, mark=found_first))
        reply = None if arrived else messages.GateReply()
        # With a rank's place on the board empty, no update begins before the agent has seen what is odd.
        if arrived and (is_odd or not point or not self._board.all_have_arrived()):
            reply = self._await_reply(point, end)
        state.channel.met = end
        context.apply()
        context.injector.begin_update(update.calls - 2)
        if reply and not reply.opened and reply.snapshot is None:
            return
        # Once one rank may have overwritten the old weights, every healthy rank must reach the new ones.
        with self._loop.settling():
            context.run_to(end)
            if point:
                self._update_checksums.queue_results()
            here = self._here(objects)
            # A host that is ahead gains nothing from an early answer, and would only take the core.
            is_validated = reply and reply.validate_from
            overtaken = self._may_hurry and not is_validated and lib.mg_only_reads_follow()
            self._loop.finish_own_work(overtaken)
            reply = reply or self._await_reply(point, end, lib.MG_READS_ONLY if overtaken else 0)
            seal = found = None
            if point and memory_map and reply.opened:
                seal, found = self._seal(point, memory_map)
            else:
                self._loop.drain()
                self._inspect_after(mark.step, memory_map, True)
            self._is_steady = point is not None
        if seal:
            self._may_hurry = seal.skippable and not reply.needs_seal
            self._announce(seal, found, hurried=self._may_hurry and not (reply.snapshot or self.cut.wanted))
        if reply.snapshot:
            with self._loop.settling():
                self._loop.drain()
        self._follow(reply, here, memory_map, seal)

    def _secure(
        self, arrival: messages.Arrival, point: Point, memory_map: MemoryMap
    ) -> tuple[Point | None, bool]:
        """Saves private memory, checksums what the update will read, and arrives. No point if given up.

        Also returns whether the weights have changed since the last update.
        """
        context, store = self._context, self._context.private_stores[point.store]
        steady, self._is_steady = self._is_steady, False
        if not (steady and store.is_ready_for(point.saved)) and not self._drain():
            return None, False
        self._update_checksums.queue_inputs(point, memory_map)
        context.link.send(messages.Approach(arrival))
        if not self._drain():
            return None, False
        arrived = self._update_checksums.read_inputs(point, memory_map)
        context.link.send(dataclasses.replace(arrived, inputs=None) if self._unskippable_until else arrived)
        is_odd = bool(arrived.mark and arrived.mark.changed)
        return dataclasses.replace(point, saved_sums=arrived.saved_sums), is_odd

    def _seal(self, point: Point, memory_map: MemoryMap) -> tuple[Seal, messages.Mark | None]:
        sums, saved_sums, mark = self._update_checksums.read_results(point, memory_map)
        self._unskippable_until = 0
        if not (skippable := saved_sums == point.saved_sums):
            point = dataclasses.replace(point, store=1 - self._context.kept_store, saved_sums=saved_sums)
            self._copy_private(point)
            self._context.kept_store = point.store
            # The first update makes its state, and that alone can look like a change.
            self._unskippable_until = 2 * point.step if point.step > 1 else 0
        return Seal(point, sums, skippable), mark

    def _announce(self, seal: Seal, mark: messages.Mark | None, hurried: bool) -> None:
        """If `hurried`, the device gets its next few calls first."""
        try:
            if hurried and not (mark and mark.has_nan) and self._loop.run(END, 0, 0) == lib.MG_INTERRUPTED:
                self._loop.run(END, 0, 0)
        finally:
            sealed = messages.Sealed(seal.point.position, seal.sums) if seal.skippable else seal
            self._context.link.send(sealed, *filter(None, [mark]))

    def _wants_point(self) -> bool:
        return self._just_in_time and self._context.communicators.has_peers

    def _here(self, objects: Objects) -> Point:
        context = self._context
        return Point(
            state.cursor,
            state.calls,
            context.step,
            context.step_calls,
            objects,
            guarded=self._loop.guards,
            tensors=context.tensors,
            iteration=context.iteration,
        )

    def _choose(self, point: Point, memory_map: MemoryMap | None) -> tuple[Point | None, str]:
        """The just-in-time point that is to be made here, or why there is none."""
        if not self._wants_point():
            return None, "" if not self._just_in_time else "no other rank holds the same state"
        if memory_map is None:
            return None, "another thread kept using the GPU while live memory was being listed"
        if not memory_map.replicated:
            return None, "the optimizer step is inside a CUDA graph, or its weights are not on the GPU"
        guarded = memory_map.guarded
        if earlier := self._loop.guards:
            guarded = tuple({*guarded, *earlier})
        point = dataclasses.replace(
            point, saved=memory_map.private, replicated=memory_map.replicated, guarded=guarded
        )
        if point.saved_bytes > PRIVATE_LIMIT:
            sizes = format_size(point.saved_bytes), format_size(PRIVATE_LIMIT)
            return None, "{} of live memory is neither replicated nor dead, which is over {}".format(*sizes)
        return dataclasses.replace(point, store=1 - self._context.kept_store), ""

    def _copy_private(self, point: Point) -> None:
        """The device must be idle."""
        self._context.private_stores[point.store].save(point.saved)
        with self._loop.settling():
            self._loop.drain()

    def _live(self, objects: Objects, memory_map: MemoryMap | None) -> tuple[Block, ...]:
        return memory_map.live if memory_map else tuple(Block(s.address, s.bytes) for s in objects.segments)

    def _arrival(
        self,
        objects: Objects,
        memory_map: MemoryMap | None,
        at_update: bool,
        step: int,
        iteration: Iteration,
        reason: str = "",
    ) -> messages.Arrival:
        live_bytes = sum(size for _, size in self._live(objects, memory_map))
        return messages.Arrival(
            objects.counts,
            step,
            live_bytes,
            at_update,
            reason=reason,
            lineup=objects.lineup,
            iteration=iteration,
        )

    def _drain(self, step: int | None = None) -> bool:
        """False if the agent would rather have this rank go on. `step` is given if that has just ended."""
        self._given_up = False
        state.channel.draining = 1
        try:
            while self._loop.run(state.cursor, lib.MG_UNTIL_DRAINED | lib.MG_SERVE_EARLY) != lib.MG_DONE:
                if self._given_up:
                    self._weight_monitor.undrained.append(self._context.step if step is None else step)
                    return False
        finally:
            state.channel.draining = 0
        return True

    def _await_reply(self, point: Point | None, position: int, mode: int = 0) -> messages.GateReply:
        reply = self._loop.reply(messages.GateReply, lib.MG_SERVE_EARLY | mode)
        state.channel.met = position
        self._just_in_time = reply.just_in_time
        self._board.expect(reply.next_turn)
        if reply.opened and point:
            self._context.kept_store = point.store
        return reply

    def _follow(
        self, reply: messages.GateReply, here: Point, memory_map: MemoryMap | None, seal: Seal | None
    ) -> None:
        """The device's memory is as it was `here`, though the cursor may have gone on."""
        if reply.snapshot is None:
            return
        self.cut = messages.FindCut(False)
        context = self._context
        live, resting = self._live(here.objects, memory_map), memory_map.replicated if memory_map else ()
        # A replay from here would not know which of the weights have been freed.
        is_resting = self._weight_monitor.has_baseline and not state.has_freed_weights
        here = dataclasses.replace(here, resting=self._weight_monitor.blocks if is_resting else ())
        snapshot = context.snapshots.take(here, live, resting, reply.snapshot, self._weight_monitor.is_intact)
        if reply.validate_from:
            validation.validate(context, *reply.validate_from, snapshot, seal)
        if reply.snapshot.hold:
            self._loop.reply(messages.Proceed)

    def _find_cut(self, message: messages.FindCut) -> None:
        self.cut = message

    def _give_up(self, _: messages.GiveUp) -> None:
        self._given_up = True
