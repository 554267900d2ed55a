"""Takes checkpoints: on request, at intervals, and to suspend the job.

Stopping every proxy is like killing every proxy, which a snapshot and the log can always recover from. So
CRIU may dump the processes wherever they are. The fresh snapshot only makes that recovery short.
"""

import asyncio
import contextlib
import shlex
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mulligan import criu, disks, intervals
from mulligan.agent.node import Node
from mulligan.agent.trainer import Trainer
from mulligan.checkpoints import inputs, stored
from mulligan.checkpoints.device_state import Piece
from mulligan.checkpoints.manifest import PROCESSES
from mulligan.checkpoints.shelf import Shelf
from mulligan.coordinator.capture import Capture, Exited
from mulligan.coordinator.journal import Journal
from mulligan.coordinator.recovery import Recoveries
from mulligan.coordinator.tree import Freezer, Tree, lifeline_name
from mulligan.errors import MulliganError, Suspended, say
from mulligan.job_folder import JobFolder
from mulligan.progress import Progress
from mulligan.settings import Settings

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
    weights: Mapping[Trainer, Sequence[Piece]] = field(default_factory=dict)


class _Recovering(Exception):
    """A fault came first."""


class Checkpointer:
    def __init__(
        self,
        settings: Settings,
        node: Node,
        recoveries: Recoveries,
        tree: Tree,
        freezer: Freezer,
        journal: Journal,
        stop: Callable[[MulliganError], None],
    ) -> None:
        self._settings, self._node, self._recoveries, self._tree = settings, node, recoveries, tree
        self._freezer, self._journal, self._stop = freezer, journal, stop
        self._folder = JobFolder(settings.job_dir)
        self.shelf = Shelf(settings.checkpoint_dir or self._folder.checkpoints)
        self.interval = intervals.Interval(time.monotonic())
        self.step: int | None = None
        """Of the newest checkpoint, once it is whole."""
        self.steps_done = 0
        """By trainers that have exited."""
        self.damaged: set[Path] = set()
        self.is_writing = self.has_suspended = False
        self.progress = Progress()
        """Of the one that is being written."""
        self.lock = asyncio.Lock()
        """Held for the whole of a checkpoint, and by whatever must not meet one."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._last_time, self._stall = -float("inf"), 0.0
        self._warned = False
        self._strays: set[int] = set()
        node.halts.on_step = self._on_step
        self._clock = asyncio.create_task(self._tick())

    def continue_from(self, step: int) -> None:
        self.step, self._last_time = step, time.monotonic()

    def warn(self) -> None:
        self._warned = True

    def drop_pending(self) -> None:
        for task in self._tasks:
            task.cancel()

    def cancel(self) -> None:
        self.drop_pending()
        self._clock.cancel()

    async def take(self, request: Request, halt: contextlib.ExitStack | None = None) -> dict[str, Any]:
        """Returns its journal entry's fields once it is on the disk. `halt` is a demand made for it."""
        try:
            with halt or contextlib.ExitStack() as halt:
                return await self._persist(request, halt)
        except Exited:
            raise
        except (OSError, MulliganError) as error:
            cause = str(error)
            if isinstance(error, OSError):
                cause = f"cannot write {error.filename or self.shelf.path}: {error.strerror}"
            self._journal.write("checkpoint_failed", reason=cause)
            raise MulliganError(f"no checkpoint was taken: {cause}") from None
        finally:
            self._last_time = time.monotonic()

    async def _tick(self) -> None:
        """For scripts whose optimizer steps are rare, or that have none to count."""
        while every := self._settings.checkpoint_every:
            await asyncio.sleep(_TICK_SECONDS)
            trainers = self._node.trainers.values()
            quiet = min((time.monotonic() - each.protection.update_time for each in trainers), default=0)
            stepless = quiet > _STEPLESS_SECONDS and not any(each.shared.steps_logged for each in trainers)
            if quiet > _TICK_SECONDS and self._is_time(every == "auto" or stepless):
                self._begin_periodic()

    def _on_step(self, trainer: Trainer, step: int) -> None:
        every = self._settings.checkpoint_every
        counted = isinstance(every, int) and step // every > trainer.protection.checkpoint_step // every
        if counted or (every and self._is_time(every == "auto")):
            for member in self._node.group_of([trainer]):
                member.protection.checkpoint_step = max(member.protection.checkpoint_step, step)
            self._begin_periodic()

    def _is_time(self, automatic: bool) -> bool:
        now = time.monotonic()
        if self._warned:
            return not self._tasks and now - self._last_time > intervals.shortest(self._stall)
        return (
            automatic and not self._tasks and now - self._last_time > self.interval.seconds(self._stall, now)
        )

    def _begin_periodic(self) -> None:
        if self._freezer.is_unavailable or self._tree.root is None:
            return
        self._warned = False
        halt = contextlib.ExitStack()
        halt.enter_context(self._node.halts.demand())
        task = asyncio.create_task(self._take_periodic(halt))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: halt.close())  # even if it is cancelled before it starts
        task.add_done_callback(lambda task: task.cancelled() or task.result())

    async def _take_periodic(self, halt: contextlib.ExitStack) -> None:
        try:
            await self.take(Request("periodic"), halt)
        except Exited:
            pass
        except MulliganError as error:
            if not self._freezer.is_unavailable:  # which has been said
                say(f"{error}; the job goes on")

    async def _persist(self, request: Request, halt: contextlib.ExitStack) -> dict[str, Any]:
        tool, failures = await self._freezer.tool(), 0
        while True:
            try:
                async with self.lock:
                    return await self._try(tool, request, halt)
            except _Recovering:
                halt.close()
                await self._recoveries.calm()
            except (criu.CriuError, Exited):
                if (failures := failures + 1) == _TRIES or self._tree.root is None:
                    self._running(request)  # the likeliest cause
                    raise
                await asyncio.sleep(_RETRY_SECONDS)

    def _running(self, request: Request) -> list[Trainer]:
        if self._tree.root is None:
            raise Exited("the job's command is not running")
        if self._recoveries.is_active and not request.frozen:
            raise _Recovering
        for trainer in self._node.trainers.values():
            trainer.lifeline.check()
            if not trainer.alive:
                raise Exited(f"rank {trainer.rank} has exited")
        return [trainer for trainer in self._node.trainers.values() if trainer not in request.frozen]

    async def _try(self, tool: criu.Criu, request: Request, halt: contextlib.ExitStack) -> dict[str, Any]:
        start = time.monotonic()
        async with contextlib.AsyncExitStack() as whole, contextlib.AsyncExitStack() as standstill:
            folder = await whole.enter_async_context(self._freezer.enter(self.shelf.writing()))
            images = await whole.enter_async_context(self._freezer.enter(self._staging(folder)))
            standstill.enter_context(self._node.halts.demand())
            halt.close()
            await self._node.halts.reach(lambda: self._running(request))
            stalled = time.monotonic()
            await standstill.enter_async_context(self._node.pause())
            self._running(request)
            capture = Capture(
                self._node, request.weights, self.steps_done, whole.enter_context(contextlib.ExitStack())
            )
            self._name_strays()
            frozen = await standstill.enter_async_context(self._dump(tool, capture.trainers, images))
            self._running(request)
            for trainer in capture.trainers:
                if trainer.pid not in frozen.pids:
                    raise MulliganError(f"rank {trainer.rank} is no longer a descendant of the job's command")
            capture.inputs = inputs.note(self._tree.streams)
            self.is_writing, self.progress = True, Progress()
            whole.callback(setattr, self, "is_writing", False)
            if not request.suspend:
                await standstill.aclose()
                saving = max((each.protection.snapshot_seconds for each in capture.trainers), default=0.0)
                self._stall = time.monotonic() - stalled + saving
            path, size = await self._freezer.call(self._write, capture, images, folder, request.reason)
            self.step, seconds = capture.step, round(time.monotonic() - start, 4)
            entry = {"path": str(path), "step": capture.step, "bytes": size, "seconds": seconds}
            entry["stall_seconds"] = seconds if request.suspend else round(self._stall, 4)
            self._journal.write("checkpoint", reason=request.reason, **entry)
            if request.suspend:
                self.has_suspended = True
                self._tree.disown()
                await self._freezer.call(frozen.kill)
                whole.callback(self._end_suspended, request, capture.step, path)
        return entry

    def _name_strays(self) -> None:
        for pid in set(self._tree.strays()) - self._strays:
            self._strays.add(pid)
            with contextlib.suppress(OSError):
                name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
                say(f"process {pid} ({name}) has left the command's tree, and will be missing after a resume")

    def _dump(
        self, tool: criu.Criu, trainers: Sequence[Trainer], images: Path
    ) -> contextlib.AbstractAsyncContextManager[criu.Frozen]:
        lifelines = {lifeline_name(index): each.lifeline.ours for index, each in enumerate(trainers)}
        assert self._tree.root
        return self._freezer.enter(tool.dump(self._tree.root, images, {**self._tree.streams, **lifelines}))

    @contextlib.contextmanager
    def _staging(self, folder: Path) -> Iterator[Path]:
        """The job stands still for the dump, so that goes to the job's local disk if checkpoints do not."""
        elsewhere = folder.stat().st_dev != self._folder.path.stat().st_dev
        local = elsewhere and not disks.is_in_memory(self._folder.path)
        images = self._folder.staging if local else folder / PROCESSES
        images.mkdir(mode=0o700)
        try:
            yield images
        finally:
            shutil.rmtree(self._folder.staging, ignore_errors=True)

    def _write(self, capture: Capture, images: Path, folder: Path, reason: str) -> tuple[Path, int]:
        self.progress.expect(sum(image.stat().st_size for image in images.iterdir()))
        if images.parent != folder:
            (folder / PROCESSES).mkdir(mode=0o700)
            for image in images.iterdir():
                with open(image, "rb") as source, stored.create(folder / PROCESSES / image.name) as target:
                    shutil.copyfileobj(source, target)
        manifest = capture.write(
            folder, self._settings, reason, self._node.gpus.retired_uuids(), self.progress
        )
        size = stored.seal(folder, manifest, self.progress)
        path = self.shelf.commit(folder)
        self.shelf.expire(self._settings.job, self._settings.checkpoints_kept, self.damaged)
        return path, size

    def _end_suspended(self, request: Request, step: int, path: Path) -> None:
        self._journal.write("suspended", path=str(path), step=step, reason=request.reason)
        resume = f"mulligan resume --job-dir {shlex.quote(str(self._folder.path))}"
        self._stop(Suspended(f"suspended in step {step} ({request.reason}); continue with `{resume}`"))
