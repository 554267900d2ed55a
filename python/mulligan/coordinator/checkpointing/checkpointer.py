"""Takes checkpoints: on request, at intervals, and to suspend the job."""

import asyncio
import contextlib
import shlex
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mulligan.coordinator.checkpointing import contents
from mulligan.coordinator.nodes import ask_each
from mulligan.coordinator.recovery.recoveries import Recoveries
from mulligan.coordinator.state import JobState
from mulligan.errors import CriuError, MulliganError, Suspended, say
from mulligan.host.tasks import Tasks
from mulligan.job import intervals
from mulligan.protocol import orders
from mulligan.protocol.orders import Exited
from mulligan.protocol.trainer import Trainer

# A dump can meet a process in a state that passes: starting, exiting, or connecting to the agent.
_TRIES = 3
_RETRY_SECONDS = 0.2
_TICK_SECONDS = 3.0
_STEPLESS_SECONDS = 60.0  # after which a number of steps means `auto`


@dataclass(frozen=True)
class Request:
    reason: str
    suspend: bool = False
    frozen: Collection[Trainer] = ()
    """Ranks whose recovery is waiting for this checkpoint."""
    weights: contents.Weights = field(default_factory=dict)


class _Recovering(Exception):
    """A fault came first."""


class Checkpointer:
    def __init__(self, job: JobState, recoveries: Recoveries) -> None:
        self._job, self._settings, self._ranks, self._nodes = job, job.settings, job.ranks, job.nodes
        self._recoveries = recoveries
        self._interval = intervals.Interval(time.monotonic())
        self.step: int | None = None
        """Of the newest checkpoint, once it is whole."""
        self.damaged: set[int] = set()
        """The numbers of those that are, or that some node has not written."""
        self.is_writing = self.has_suspended = self._is_unavailable = False
        self.lock = asyncio.Lock()
        """Held for the whole of a checkpoint, and by whatever must not meet one."""
        self._tasks = Tasks()
        self._last_time, self._stall = -float("inf"), 0.0
        self._warned = False
        self._clock = asyncio.create_task(self._tick())

    def continue_from(self, step: int) -> None:
        self.step, self._last_time = step, time.monotonic()

    def due_step(self, trainer: Trainer) -> int | None:
        every = self._settings.checkpoint_every
        return (trainer.checkpoint_step // every + 1) * every if isinstance(every, int) else None

    @property
    def is_due(self) -> bool:
        """Whether the next step is to end with one, whichever it is."""
        every = self._settings.checkpoint_every
        return bool(every) and not self._is_unavailable and self._is_time(every == "auto")

    def warn(self) -> None:
        self._warned = True

    def on_rewind(self) -> None:
        """The more often the job is rewound, the more often checkpoints are taken."""
        self._interval.note_failure(time.monotonic())

    def disable(self) -> bool:
        """CRIU cannot run. Returns whether that is new."""
        is_new, self._is_unavailable = not self._is_unavailable, True
        return is_new

    def drop_pending(self) -> None:
        self._tasks.cancel()

    def cancel(self) -> None:
        self.drop_pending()
        self._clock.cancel()

    async def take(self, request: Request, demand: contextlib.ExitStack | None = None) -> dict[str, Any]:
        """Returns its journal entry's fields once it is on the disk. `demand` holds the ranks for it."""
        try:
            with demand or contextlib.ExitStack() as demand:
                return await self._persist(request, demand)
        except Exited:
            raise
        except MulliganError as error:
            self._job.journal.write("checkpoint_failed", reason=str(error))
            raise MulliganError(f"no checkpoint was taken: {error}") from None
        finally:
            self._last_time = time.monotonic()

    async def _tick(self) -> None:
        """For scripts whose optimizer steps are rare, or that have none to count."""
        while every := self._settings.checkpoint_every:
            await asyncio.sleep(_TICK_SECONDS)
            trainers = self._ranks.without_helpers
            quiet = min((time.monotonic() - each.updates.update_time for each in trainers), default=0)
            stepless = quiet > _STEPLESS_SECONDS and not any(each.shared.steps_logged for each in trainers)
            if quiet > _TICK_SECONDS and self._is_time(every == "auto" or stepless):
                self._begin_periodic()

    def on_step(self, trainer: Trainer, step: int) -> None:
        due_step = self.due_step(trainer)
        if (due_step is not None and step >= due_step) or self.is_due:
            for member in self._ranks.group_of(trainer):
                member.checkpoint_step = max(member.checkpoint_step, step)
            self._begin_periodic()

    def _is_time(self, automatic: bool) -> bool:
        if self._tasks or not (automatic or self._warned):
            return False
        now = time.monotonic()
        gap = intervals.shortest(self._stall) if self._warned else self._interval.seconds(self._stall, now)
        return now - self._last_time > gap

    def _begin_periodic(self) -> None:
        if self._is_unavailable or not self._nodes.is_running:
            return
        self._warned = False
        demand = contextlib.ExitStack()
        demand.enter_context(self._job.quiesce.demand())
        task = self._tasks.start(self._take_periodic(demand))
        task.add_done_callback(lambda _: demand.close())  # even if it is cancelled before it starts

    async def _take_periodic(self, demand: contextlib.ExitStack) -> None:
        try:
            await self.take(Request("periodic"), demand)
        except Exited:
            pass
        except MulliganError as error:
            if not self._is_unavailable:  # which has been said
                say(f"{error}; the job goes on")

    async def _persist(self, request: Request, demand: contextlib.ExitStack) -> dict[str, Any]:
        failures = 0
        await self._nodes.ask(orders.Prepare())
        while True:
            try:
                async with self.lock:
                    return await self._try(request, demand)
            except _Recovering:
                demand.close()
                recoveries = self._recoveries
                await (recoveries.give_way(request.reason) if request.suspend else recoveries.wait())
            except (CriuError, Exited):
                if (failures := failures + 1) == _TRIES or not self._nodes.is_running:
                    self._running(request)  # the likeliest cause
                    raise
                await asyncio.sleep(_RETRY_SECONDS)

    def _running(self, request: Request) -> list[Trainer]:
        if not self._nodes.is_running:
            raise Exited("the job's command is not running")
        if self._recoveries.is_active and not request.frozen:
            raise _Recovering
        for trainer in self._ranks:
            if not trainer.alive:
                raise Exited(f"{trainer.name} has exited")
        frozen = set(request.frozen)
        return [trainer for trainer in self._ranks if trainer not in frozen]

    async def _try(self, request: Request, demand: contextlib.ExitStack) -> dict[str, Any]:
        start, nodes, ranks = time.monotonic(), self._nodes, self._ranks
        async with contextlib.AsyncExitStack() as whole, contextlib.AsyncExitStack() as at_rest:
            whole.push_async_callback(self._close)
            if (number := await nodes.next_checkpoint()) is not None:
                self.damaged.add(number)
            await nodes.ask(orders.Open(number))
            at_rest.enter_context(self._job.quiesce.demand())
            demand.close()
            await self._job.quiesce.reach(lambda: self._running(request), may_wait=not request.suspend)
            stalled = time.monotonic()
            at_rest.enter_context(self._job.stalls.pause())
            await self._job.settle()
            await nodes.ask(orders.Pause())
            self._running(request)
            contents.check(ranks, request.weights)
            active = nodes.active  # as they are now: one that is lost must fail the checkpoint
            plans = contents.orders_for(ranks, active, request.weights)
            await ask_each(plans.items())
            parts = await nodes.survey()
            await nodes.ask(orders.Dump())
            self.is_writing, step = True, plans[active[0]].step
            whole.callback(setattr, self, "is_writing", False)
            if not request.suspend:
                await nodes.ask(orders.Thaw())
                await at_rest.aclose()
                saving = max((each.snapshots.snapshot_seconds for each in ranks), default=0)
                self._stall = time.monotonic() - stalled + saving
            writes = (orders.Write(request.reason, part) for part in parts)
            written = await ask_each(zip(active, writes, strict=True))
            self.damaged.discard(written[0].number)
            await nodes.ask(orders.Expire(frozenset(self.damaged)))
            self.step, path, size = step, nodes.path_of(written[0].path), sum(w.bytes for w in written)
            seconds = round(time.monotonic() - start, 4)
            entry = {"path": str(path), "step": step, "bytes": size, "seconds": seconds}
            entry["stall_seconds"] = seconds if request.suspend else round(self._stall, 4)
            self._job.journal.write("checkpoint", reason=request.reason, **entry)
            if request.suspend:
                self.has_suspended = True
                with contextlib.suppress(MulliganError):  # a node that is lost now has written its part
                    await nodes.ask(orders.Kill())
            else:
                nodes.on_checkpoint(written[0].number, step)
        if request.suspend:
            self._end_suspended(request, step, path)
        return entry

    async def _close(self) -> None:
        with contextlib.suppress(MulliganError):  # a node that is lost holds nothing
            await self._nodes.ask(orders.Close())

    def _end_suspended(self, request: Request, step: int, path: Path) -> None:
        self._job.journal.write("suspended", path=str(path), step=step, reason=request.reason)
        resume = f"mulligan resume --job-dir {shlex.quote(str(self._settings.job_dir))}"
        advice = f"continue with `{resume}`{self._nodes.where_to_resume}"
        self._job.stop(Suspended(f"suspended in step {step} ({request.reason}); {advice}"))
