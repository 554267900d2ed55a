"""The agent as the coordinator sees it: it carries out orders."""

import asyncio
import contextlib
import inspect
import json
from collections.abc import Awaitable, Sequence
from typing import Any

from mulligan import criu, orders
from mulligan.agent import reading
from mulligan.agent.crew import Crew, Listener
from mulligan.agent.doorway import Doorway
from mulligan.agent.restorer import Restorer
from mulligan.agent.saver import Saver
from mulligan.agent.trainer import LocalTrainer
from mulligan.agent.tree import Freezer, Steps, Tree
from mulligan.checkpoints.shelf import Shelf
from mulligan.compatibility import Reports
from mulligan.errors import MulliganError
from mulligan.job_folder import JobFolder
from mulligan.machine import Machine
from mulligan.settings import Settings
from mulligan.undo.history import History


class Node:
    lag = 0.0

    def __init__(self, settings: Settings, machine: Machine, tree: Tree, listener: Listener) -> None:
        self._settings, self._tree = settings, tree
        self.name = settings.cluster.name if settings.cluster else ""
        self.uuids: Sequence[str] = machine.gpus
        self.snapshot_memory = settings.snapshot_memory
        self.snapshot_disk = settings.snapshot_disk if settings.spill_dir else 0
        self.crew = crew = Crew(settings, machine, tree, self, listener)
        is_needed = bool(settings.checkpoint_every or settings.checkpoint_on)
        self._freezer = Freezer(lambda error: listener.on_no_criu(str(error)), is_needed)
        self.steps = Steps()
        loop = asyncio.get_running_loop()
        self._history = history = History(
            JobFolder(settings.job_dir),
            tree.streams,
            lambda reason: loop.call_soon_threadsafe(listener.stop, reason),
        )
        self.saver = Saver(settings, crew, tree, self._freezer, self.steps, history)
        self.restorer = Restorer(settings, machine, crew, tree, self._freezer, self.steps, listener, history)
        self._doorway: Doorway | None = None
        self._reports = Reports(listener.note)
        self.door = settings.job_dir
        """The job folder that its trainers know."""
        self._redirects: dict[criu.Endpoint, str] = {}

    def keep_in(self, shelf: Shelf, job: str) -> None:
        self.saver.shelf = self.restorer.shelf = shelf
        self.saver.job = self.restorer.job = job
        self._history.keep_in(shelf.path, job)

    def open_door(self) -> None:
        self.close_door()
        crew, self._history.door = self.crew, self.door
        self._doorway = Doorway(self.door, crew.attach, crew.stop_for, crew.gpus.answer, self._reports.add)
        criu.redirect(self.door, self._redirects)

    def close_door(self) -> None:
        self._history.close()
        if self._doorway:
            self._doorway.close()
            self._doorway = None

    async def close(self) -> None:
        self._freezer.close()
        self.close_door()
        await self.crew.close()

    @property
    def is_running(self) -> bool:
        return self._tree.root is not None

    @property
    def trainer_count(self) -> int:
        return len(self.crew.trainers)

    @property
    def progress(self) -> float | None:
        return self.saver.progress.share()

    def order(self, order: orders.Order[None]) -> None:
        self.obey(order)

    def ask(self, order: orders.Order[orders.Answer]) -> Awaitable[orders.Answer]:
        async def answer() -> Any:
            result = self.obey(order)
            return await result if inspect.isawaitable(result) else result

        return answer()

    def obey(self, order: orders.Order[Any]) -> object:
        """Returns the answer, or an awaitable for it."""
        match order:
            case orders.ForTrainer(number):
                if (trainer := self.crew.trainers.get(number)) is None:
                    if isinstance(order, orders.ReadLog | orders.FindGpu | orders.Replace):
                        raise orders.Exited("it has exited")
                    return None
                return self._obey_for(trainer, order)
            case orders.RetireGpu(gpu, reason):
                self.crew.gpus.retire(gpu, reason)
                return None
            case orders.Abandon():
                self.restorer.abandon()
                return None
        return self.steps.take(self._take_step, order)

    async def _take_step(self, order: orders.Order[Any]) -> object:
        match order:
            case orders.Close():
                await self.steps.close()
            case orders.Redirect(listeners, routes):
                await self.saver.retarget(routes)
                self._redirects |= listeners
                if self._doorway:
                    criu.redirect(self.door, self._redirects)
            case orders.Clear() | orders.Choose() | orders.Load() | orders.Run():
                return await self.restorer.obey(order)
            case _:
                return await self.saver.obey(order)
        return None

    def _obey_for(self, trainer: LocalTrainer, order: orders.ForTrainer[Any]) -> object:
        match order:
            case orders.Remove():
                self.crew.remove(trainer)
            case orders.Replace():
                return self.crew.replace(trainer, order)
            case orders.FindGpu():
                return self._find_gpu(trainer, order)
            case orders.TakeGpu():
                self.crew.berths.take(trainer, order.gpu)
            case orders.ReadLog():
                return orders.Calls(self._read_log(trainer, order.starts, order.whole))
            case orders.KeepCalls():
                with contextlib.suppress(OSError, MulliganError):
                    calls = json.dumps(self._read_log(trainer, order.starts, whole=False))
                    (self._settings.job_dir / f"calls.{trainer.rank}.json").write_text(calls)
            case _:
                trainer.obey(order)
        return None

    async def _find_gpu(self, trainer: LocalTrainer, order: orders.FindGpu) -> orders.Target:
        await self.crew.gpus.examine()
        if self.crew.trainers.get(trainer.number) is not trainer:
            raise orders.Exited("it has exited")
        return orders.Target(self.crew.berths.find(trainer, order.wanted, order.needed_bytes))

    @staticmethod
    def _read_log(trainer: LocalTrainer, starts: Sequence[tuple[int, int]], whole: bool) -> dict[str, Any]:
        return {"rank": trainer.rank, **reading.read_log(trainer.channel, starts, whole)}
