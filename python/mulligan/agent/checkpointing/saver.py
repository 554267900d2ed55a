"""Writes this node's part of a checkpoint, one order at a time.

Stopping every proxy is like killing every proxy, which a snapshot and the log can always recover from. So
CRIU may dump the processes wherever they are. The fresh snapshot only makes that recovery short.
"""

import contextlib
import shutil
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mulligan import criu
from mulligan.agent.checkpointing import process_tree
from mulligan.agent.checkpointing.process_tree import CriuThread, Operation, exit_pipe_name
from mulligan.agent.checkpointing.writer import Capture
from mulligan.agent.supervisor import Supervisor
from mulligan.checkpoints.manifest import PROCESSES
from mulligan.checkpoints.store import Store, number_of, write_manifest
from mulligan.errors import CriuError, MulliganError, say
from mulligan.host import disks
from mulligan.host.progress import Progress
from mulligan.job.command import Command
from mulligan.job.settings import Settings
from mulligan.job_folder import JobFolder
from mulligan.protocol import orders
from mulligan.protocol.routes import Route
from mulligan.undo.history import History
from mulligan.undo.records import NO_CHECKPOINT


class Saver:
    # Each is set by an earlier order than those that read it.
    store: Store
    job: str
    _target: Store
    _folder: Path
    _images: Path
    _capture: Capture
    _frozen: criu.FrozenTree

    def __init__(
        self,
        settings: Settings,
        supervisor: Supervisor,
        command: Command,
        criu_thread: CriuThread,
        operation: Operation,
        history: History,
    ) -> None:
        self._settings, self._supervisor, self._command = settings, supervisor, command
        self._criu_thread, self._operation, self._history = criu_thread, operation, history
        self._job_folder = JobFolder(settings.job_dir)
        self.progress = Progress()
        self._still: criu.Standstill | None = None
        self._strays: set[int] = set()

    async def obey(self, order: orders.Order[Any]) -> object:
        try:
            return await self._obey(order)
        except CriuError:
            if not isinstance(order, orders.Prepare):
                self._supervisor.check_running()  # the likeliest cause
            raise
        except OSError as error:
            raise MulliganError(
                f"cannot write {error.filename or self.store.path}: {error.strerror}"
            ) from None

    async def retarget(self, routes: Mapping[Route, Route]) -> None:
        if self._still:
            await self._criu_thread.call(self._still.retarget, routes)

    async def _obey(self, order: orders.Order[Any]) -> object:
        match order:
            case orders.Prepare():
                await self._criu_thread.tool()
                return orders.Prepared(await self._criu_thread.call(self.store.next_number))
            case orders.Open():
                await self._open(order)
            case orders.Pause():
                await self._operation.standstill.enter_async_context(
                    self._supervisor.pauses.pause(self._supervisor.trainers.values())
                )
                self._supervisor.check_running()
            case orders.Capture():
                await self._freeze(order)
            case orders.StandStill():
                await self._stand_still()
            case orders.Look():
                return await self._criu_thread.call((self._still or self._frozen).survey)
            case orders.Dump():
                await self._dump()
            case orders.Thaw():
                await self._operation.standstill.aclose()
            case orders.Write():
                return await self._criu_thread.call(self._write, order)
            case orders.Expire(spared):
                await self._criu_thread.call(self._expire, spared)
            case orders.Kill():
                self._command.disown()
                await self._criu_thread.call(self._frozen.kill)
        return None

    async def _open(self, order: orders.Open) -> None:
        whole = self._operation.whole
        whole.callback(setattr, self, "progress", Progress())
        self._target = self.store
        if order.is_move:
            self._target = Store(self._job_folder.moving)
            whole.callback(shutil.rmtree, self._target.path, ignore_errors=True)
        self._folder = await whole.enter_async_context(
            self._criu_thread.enter(self._target.writing(order.number))
        )
        self._images = await whole.enter_async_context(self._criu_thread.enter(self._staging(self._folder)))

    async def _freeze(self, order: orders.Capture) -> None:
        self._supervisor.check_running()
        release = self._operation.whole.enter_context(contextlib.ExitStack())
        self._capture = capture = Capture(self._supervisor, order, release)
        self._name_strays()
        exit_watchers = {
            exit_pipe_name(index): each.exit_watcher.ours for index, each in enumerate(capture.trainers)
        }
        tool, root = await self._criu_thread.tool(), self._command.root
        assert root
        freezing = tool.freeze(root, self._images, {**self._command.streams, **exit_watchers})
        self._frozen = await self._operation.standstill.enter_async_context(self._criu_thread.enter(freezing))

    async def _stand_still(self) -> None:
        if self._command.root is None:
            raise orders.Exited("the job's command is not running")
        stack = self._operation.standstill
        self._still = await stack.enter_async_context(
            self._criu_thread.enter(criu.standstill(self._command.root))
        )
        stack.callback(setattr, self, "_still", None)

    async def _dump(self) -> None:
        await self._criu_thread.call(self._frozen.save, self._history.began)
        number = number_of(self._folder) if self._target is self.store else NO_CHECKPOINT
        await self._criu_thread.call(self._history.mark, number, self._frozen)
        self._supervisor.check_running()
        for trainer in self._capture.trainers:
            if trainer.pid not in self._frozen.pids:
                raise MulliganError(f"rank {trainer.rank} is no longer a descendant of the job's command")
        self._capture.inputs = process_tree.note_inputs(self._command.streams)

    def _expire(self, damaged: Collection[int]) -> None:
        self.store.expire(self.job, self._settings.checkpoints_kept, damaged)
        self._history.expire(set(map(number_of, self.store.checkpoints())).difference(damaged))

    def _name_strays(self) -> None:
        for pid in set(self._command.strays()) - self._strays:
            self._strays.add(pid)
            with contextlib.suppress(OSError):
                name = Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
                say(f"process {pid} ({name}) has left the command's tree, and will be missing after a resume")

    @contextlib.contextmanager
    def _staging(self, folder: Path) -> Iterator[Path]:
        """The job is stopped during the dump, so the dump goes to a local disk even if checkpoints do not."""
        own = self._job_folder
        local = folder.stat().st_dev != own.path.stat().st_dev and not disks.is_in_memory(own.path)
        images = own.staging if local else folder / PROCESSES
        images.mkdir(mode=0o700)
        try:
            yield images
        finally:
            shutil.rmtree(own.staging, ignore_errors=True)

    def _write(self, order: orders.Write) -> orders.Written:
        images, folder = self._images, self._folder
        self.progress.expect(sum(image.stat().st_size for image in images.iterdir()))
        if images.parent != folder:
            (folder / PROCESSES).mkdir(mode=0o700)
            for image in images.iterdir():
                with open(image, "rb") as source, disks.create(folder / PROCESSES / image.name) as target:
                    shutil.copyfileobj(source, target)
        settings = replace(self._settings, job=self.job)
        manifest = self._capture.write(folder, settings, order.reason, self.progress)
        size = write_manifest(folder, replace(manifest, part=order.part), self.progress)
        path = self._target.commit(folder)
        return orders.Written(path, number_of(path), size)
