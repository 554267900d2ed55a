"""The agent as the coordinator sees it: it carries out orders."""

import asyncio
import contextlib
import inspect
import json
from collections.abc import Awaitable, Sequence
from typing import Any

from mulligan import criu
from mulligan.agent import environment, log_reader
from mulligan.agent.checkpointing.process_tree import CriuThread, Operation
from mulligan.agent.checkpointing.restorer import Restorer
from mulligan.agent.checkpointing.saver import Saver
from mulligan.agent.shim_server import ShimServer
from mulligan.agent.supervisor import Listener, Supervisor
from mulligan.agent.trainer import LocalTrainer
from mulligan.checkpoints.store import Store
from mulligan.errors import MulliganError
from mulligan.job.command import Command
from mulligan.job.journal import CompatibilityReports
from mulligan.job.machine import Machine
from mulligan.job.settings import Settings
from mulligan.job_folder import JobFolder
from mulligan.protocol import orders
from mulligan.protocol.routes import Endpoint
from mulligan.undo.history import History


class Node:
    lag = 0.0

    def __init__(self, settings: Settings, machine: Machine, command: Command, listener: Listener) -> None:
        self._settings, self._machine, self._command = settings, machine, command
        self.name = settings.cluster.name if settings.cluster else ""
        self.uuids: Sequence[str] = machine.gpus
        self.snapshot_memory = settings.snapshot_memory
        self.snapshot_disk = settings.snapshot_disk if settings.spill_dir else 0
        self.supervisor = supervisor = Supervisor(settings, machine, command, self, listener)
        is_needed = bool(settings.checkpoint_every or settings.checkpoint_on)
        self._criu_thread = CriuThread(lambda error: listener.on_no_criu(str(error)), is_needed)
        self.operation = Operation()
        loop = asyncio.get_running_loop()
        self._history = history = History(
            JobFolder(settings.job_dir),
            command.streams,
            lambda reason: loop.call_soon_threadsafe(listener.stop, reason),
        )
        self.saver = Saver(settings, supervisor, command, self._criu_thread, self.operation, history)
        self.restorer = Restorer(
            settings, machine, supervisor, command, self._criu_thread, self.operation, listener, history
        )
        self._shim_server: ShimServer | None = None
        self._reports = CompatibilityReports(listener.note)
        self.known_job_dir = settings.job_dir
        """The job folder that its trainers know."""
        self._redirects: dict[Endpoint, str] = {}

    def keep_in(self, store: Store, job: str) -> None:
        self.saver.store = self.restorer.store = store
        self.saver.job = self.restorer.job = job
        self._history.keep_in(store.path, job)

    def start_command(self) -> None:
        variables = environment.for_job(self._command.environment, self._settings, self._machine)
        self._command.start(self._settings.command, variables)

    def report_exits(self) -> None:
        """The coordinator must hear of a trainer's exit before it hears of the command's."""
        for trainer in list(self.supervisor.trainers.values()):
            trainer.exit_watcher.check()

    def listen_for_shims(self) -> None:
        self.stop_listening_for_shims()
        supervisor, self._history.known_job_dir = self.supervisor, self.known_job_dir
        self._shim_server = ShimServer(
            self.known_job_dir,
            supervisor.attach,
            supervisor.stop_for,
            supervisor.gpus.answer,
            self._reports.add,
        )
        criu.redirect(self.known_job_dir, self._redirects)

    def stop_listening_for_shims(self) -> None:
        self._history.close()
        if self._shim_server:
            self._shim_server.close()
            self._shim_server = None

    async def close(self) -> None:
        self._criu_thread.close()
        self.stop_listening_for_shims()
        await self.supervisor.close()

    @property
    def is_running(self) -> bool:
        return self._command.root is not None

    @property
    def trainer_count(self) -> int:
        return len(self.supervisor.trainers)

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
                if (trainer := self.supervisor.trainers.get(number)) is None:
                    if isinstance(order, orders.ReadLog | orders.FindGpu | orders.Replace):
                        raise orders.Exited("it has exited")
                    return None
                return self._obey_for(trainer, order)
            case orders.RetireGpu(gpu, reason):
                self.supervisor.gpus.retire(gpu, reason)
                return None
            case orders.Abandon():
                self.restorer.abandon()
                return None
        return self.operation.take(self._obey_in_operation, order)

    async def _obey_in_operation(self, order: orders.Order[Any]) -> object:
        match order:
            case orders.Close():
                await self.operation.close()
            case orders.Redirect(listeners, routes):
                await self.saver.retarget(routes)
                self._redirects |= listeners
                if self._shim_server:
                    criu.redirect(self.known_job_dir, self._redirects)
            case orders.Clear() | orders.Choose() | orders.Load() | orders.Run():
                return await self.restorer.obey(order)
            case _:
                return await self.saver.obey(order)
        return None

    def _obey_for(self, trainer: LocalTrainer, order: orders.ForTrainer[Any]) -> object:
        match order:
            case orders.Remove():
                self.supervisor.remove(trainer)
            case orders.Replace():
                return self.supervisor.replace(trainer, order)
            case orders.FindGpu():
                return self._find_gpu(trainer, order)
            case orders.TakeGpu():
                self.supervisor.gpu_allocator.take(trainer, order.gpu)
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
        await self.supervisor.gpus.examine()
        if self.supervisor.trainers.get(trainer.number) is not trainer:
            raise orders.Exited("it has exited")
        return orders.Target(self.supervisor.gpu_allocator.find(trainer, order.wanted, order.needed_bytes))

    @staticmethod
    def _read_log(trainer: LocalTrainer, starts: Sequence[tuple[int, int]], whole: bool) -> dict[str, Any]:
        return {"rank": trainer.rank, **log_reader.read_log(trainer.channel, starts, whole)}
