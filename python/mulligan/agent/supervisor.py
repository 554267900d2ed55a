"""This node's trainers and their proxies."""

import asyncio
import contextlib
import dataclasses
import itertools
import os
import signal
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from typing import Protocol

from mulligan._native import lib
from mulligan.agent import environment
from mulligan.agent.bad_gpu_hook import BadGpuHook
from mulligan.agent.exit_watcher import Exit, ExitWatcher
from mulligan.agent.gpu_allocator import GpuAllocator
from mulligan.agent.gpu_errors import GpuErrors
from mulligan.agent.gpus import Gpus
from mulligan.agent.libraries import libraries_of
from mulligan.agent.mirror.guests import Guests
from mulligan.agent.mirror.home import CANNOT_REACH_PINNED, Mirror, Mirrors
from mulligan.agent.mirror.loopback import Loopback, LoopbackProxy
from mulligan.agent.mirror.processes import RemoteProxy
from mulligan.agent.proxy_process import ProxyProcess
from mulligan.agent.refusals import Refusals
from mulligan.agent.stacks import Stacks
from mulligan.agent.standbys import Setup, StandbyPool
from mulligan.agent.trainer import Attach, LocalTrainer, SharedFiles, memory_file, new_files
from mulligan.agent.unshimmed import UnshimmedProcesses
from mulligan.errors import MulliganError, say
from mulligan.faults import FaultKind
from mulligan.host import memory
from mulligan.host.tasks import Tasks
from mulligan.job import debug_switches
from mulligan.job.command import ENDING_SIGNALS, FORWARDED_SIGNALS, Command
from mulligan.job.machine import Machine
from mulligan.job.settings import Settings
from mulligan.job_folder import JobFolder
from mulligan.protocol import messages, mirroring, orders
from mulligan.protocol.channel import BOARD_BYTES
from mulligan.protocol.points import RecoveryPoints
from mulligan.protocol.trainer import Node, who

_TICK_SECONDS, _PAUSE_POLL_SECONDS = 0.25, 0.005
_ADDRESS_TRIES = 20
_START_SECONDS = 120.0
_CLOSE_SECONDS = 12.0  # a proxy with much to unpin may take longer, and the job's end need not wait
_EXIT_SECONDS, _REPLACED_EXIT_SECONDS = 10.0, 60.0


class Listener(Protocol):
    """The coordinator, or the way to it."""

    def note(self, event: str, **fields: object) -> None: ...
    def stop(self, reason: str) -> None: ...
    def on_no_criu(self, reason: str) -> None: ...
    def admit(self, trainer: LocalTrainer, persisted: orders.PersistedRankState) -> None: ...
    def hear(self, trainer: LocalTrainer, epoch: int, message: object) -> None: ...


def _mirror_of(trainer: LocalTrainer) -> Mirror | None:
    """That of its last proxy, if that is on another node."""
    host = trainer.proxy.host if isinstance(trainer.proxy, RemoteProxy) else None
    return host if isinstance(host, Mirror) else None


class Supervisor:
    def __init__(
        self, settings: Settings, machine: Machine, command: Command, node: Node, listener: Listener
    ) -> None:
        self.settings, self.command, self.listener = settings, command, listener
        self._machine, self._node = machine, node
        self.trainers: dict[int, LocalTrainer] = {}
        self.exits = JobFolder(settings.job_dir).exits
        """In the job folder that the trainers know."""
        self.find_marker: Callable[[], str] = str
        """See checkpointing/markers.py."""
        self._numbers = itertools.count(1)
        self._bad_gpu_hook = BadGpuHook(settings.on_bad_gpu, machine.gpus, listener.note)
        self.gpus = Gpus(machine, self._bad_gpu_hook, self._on_gpu_lost, self._on_gpu_warning)
        self.stacks = Stacks(self.trainers)
        self.refusals = Refusals(self.trainers, listener.note, self.stop_for)
        self.gpu_allocator = GpuAllocator(self.gpus, self.trainers)
        self._spill_dir = settings.spill_dir if settings.snapshot_disk else None
        self.mirrors = Mirrors(machine, self.gpus, self._on_hosts_news)
        self.guests = Guests(machine, self.gpus, self.gpu_allocator, self._spill_dir, self._lose_gpu)
        self._loopbacks: dict[LocalTrainer, Loopback] = {}
        self._gpu_errors = GpuErrors()
        self._deferred: list[Callable[[], object]] | None = None
        """During a pause, what waits for its end."""
        self._standby = StandbyPool(bool(machine.spares))
        self._setups: dict[LocalTrainer, Setup] = {}
        self._has_told_of_low_memory = False
        self._choices: defaultdict[int, dict[bytes, bytes]] = defaultdict(dict)
        self._board = memory_file("board", BOARD_BYTES)
        self._recovering: set[LocalTrainer] = set()
        self._endings = Tasks()
        stop = listener.stop if settings.require_protection else None
        self.unshimmed = UnshimmedProcesses(machine.device_file, command, listener.note, stop)
        self._upkeep = Tasks()
        self._upkeep.start(self._keep_up())
        self._upkeep.start(self.unshimmed.watch())

    async def close(self) -> None:
        self._upkeep.cancel()
        self.gpus.close()
        self._standby.close()
        self.discard()
        self._endings.start(self._bad_gpu_hook.close())
        await asyncio.wait({*self._endings, *self.guests.tasks}, timeout=_CLOSE_SECONDS)
        os.close(self._board)

    @property
    def proxy_pids(self) -> set[int]:
        return {each.proxy_pid for each in self.trainers.values() if not each.hosted}

    def number_after(self, number: int) -> None:
        """In a cluster, the coordinator gives each node a range of numbers for its trainers."""
        self._numbers = itertools.count(number + 1)

    @contextlib.asynccontextmanager
    async def pause(self, trainers: Collection[LocalTrainer]) -> AsyncIterator[None]:
        """Stops their proxies, so that only the trainers write to what they share."""
        for trainer in trainers:
            trainer.log_pages.release()  # or a dump would hold them
        proxies = [trainer.proxy for trainer in trainers if trainer.proxy]
        deferred = self._deferred = []
        try:
            await asyncio.gather(*(proxy.pause() for proxy in proxies))
            yield
        finally:
            self._deferred = None
            for call in deferred:
                call()
            for proxy in proxies:
                proxy.unpause()

    def discard(self) -> None:
        for trainer in list(self.trainers.values()):
            self.remove(trainer)
        self.guests.end_all("its host has ended all its proxies")

    def remove(self, trainer: LocalTrainer) -> None:
        self._end_proxy(trainer)
        del self.trainers[trainer.number]
        self._recovering.discard(trainer)
        self._setups.pop(trainer, None)
        self.mirrors.remove(trainer)
        if loopback := self._loopbacks.pop(trainer, None):
            loopback.files.close()
        trainer.is_armed.set()
        trainer.close()

    async def await_proxies(self) -> None:
        """Until those that were ended have let go of their GPUs."""
        await asyncio.gather(*self._endings, *self.guests.endings)

    def check_running(self) -> None:
        if self.command.root is None:
            raise orders.Exited("the job's command is not running")
        for trainer in list(self.trainers.values()):
            trainer.exit_watcher.check()
            if not trainer.alive:
                raise orders.Exited(f"{trainer.name} has exited")

    def admit(self, attach: Attach, files: SharedFiles, watcher: ExitWatcher, number: int) -> LocalTrainer:
        """A new or restored trainer, which has no proxy yet. With 0 for its number, it gets the next."""
        libraries = libraries_of(attach.pid, self._machine, attach.environment)
        number = number or next(self._numbers)
        trainer = LocalTrainer(number, self._node, attach, files, watcher, self._spill_dir)
        self.trainers[number] = trainer
        trainer.libraries, trainer.shared.is_metered = libraries, self.settings.share_gpus
        return trainer

    def watch(self, trainer: LocalTrainer) -> None:
        """Once the trainer holds its end of the exit watcher's pipe."""
        command, is_root = self.command, trainer.pid == self.command.root

        def on_end(end: Exit) -> None:
            status = command.await_status() if end.wait_status is None and is_root else end.wait_status
            trainer.alive, trainer.wait_status = False, status
            fatal = {*ENDING_SIGNALS, signal.SIGKILL, os.WTERMSIG(status or 0)}
            sent = command.forwarded | end.launcher_signals.intersection({*FORWARDED_SIGNALS, signal.SIGKILL})
            worker_signal = end.dead_workers.get(trainer.shared.iterations_logged, 0)
            marker = self.find_marker() if worker_signal or os.WIFSIGNALED(status or 0) else ""
            self._report(trainer, orders.Ended(status, not fatal.isdisjoint(sent), worker_signal, marker))

        trainer.exit_watcher.watch(trainer.pid, self.exits, on_end)

    async def attach(self, attach: Attach, hand_over: Callable[[Sequence[int]], None]) -> None:
        if self._endings:  # a launcher has waited for its last workers, but not for their proxies' GPU memory
            await asyncio.wait(self._endings)
        await self._await_no_pause()
        try:
            trainer = self.admit(attach, new_files(self.settings.log_budget), ExitWatcher(), 0)
        except OSError as error:
            raise MulliganError(f"cannot make a log for process {attach.pid}: {error.strerror}") from None
        trainer.shared.known_gpus = attach.gpus
        trainer.gpus = [self.gpus.stand_in(gpu) for gpu in trainer.gpus]
        self.listener.admit(trainer, orders.PersistedRankState(RecoveryPoints()))
        await trainer.is_armed.wait()  # by which time it has its rank
        if self._endings:  # those of a failed job, which was being saved until now
            await asyncio.wait(self._endings)
        await self._await_no_pause()
        if self.trainers.get(trainer.number) is trainer:
            if trainer.proxy is None:
                self.gpu_allocator.follow_rank(trainer)
                self._start_proxy(trainer, replacement=False)
            hand_over([*trainer.shared_files, trainer.exit_watcher.theirs])
            self.watch(trainer)

    def stop_for(self, pid: int, reason: str) -> None:
        name = next((trainer.name for trainer in self.trainers.values() if trainer.pid == pid), None)
        self.listener.stop(f"{name}: {reason}" if name else reason)

    async def replace(self, trainer: LocalTrainer, order: orders.Replace) -> orders.Replaced:
        in_use, proxy, mirror = trainer.gpus_in_use, trainer.proxy, _mirror_of(trainer)
        self._recovering.add(trainer)
        if order.is_strike and mirror:
            mirror.strike()
        elif order.is_strike:
            self.gpus.strike(self.gpu_allocator.main_gpu(trainer))
        self.mirrors.tidy(trainer)
        if proxy and not await proxy.wait(_REPLACED_EXIT_SECONDS) and not mirror:
            self.gpus.retire(in_use[0], "keeps a killed process from ending")
        hosted, problem = trainer.hosted, ""
        if hosted:
            problem = await self.mirrors.examine(trainer, hosted)
        else:
            await self.gpus.examine()
        if self.trainers.get(trainer.number) is not trainer or trainer.proxy is not proxy:
            return orders.Replaced()  # a rewind or a later order has overtaken this one
        allocator, trainer.borrowed_gpus = self.gpu_allocator, []
        if hosted:
            replaced = orders.Replaced((), problem and f"{trainer.place} {problem}", problem)
        else:
            replaced = (allocator.lend if order.is_loan else allocator.after_fault)(trainer, order)
        if not replaced.why_no_gpu:
            self._start_proxy(trainer, replacement=True)
        return replaced

    async def _await_no_pause(self) -> None:
        while self._deferred is not None:
            await asyncio.sleep(_PAUSE_POLL_SECONDS)

    def _after_pause(self, call: Callable[[], object]) -> None:
        """Now, if there is none. Even a fault can wait, because a stopped proxy delivers nothing."""
        if self._deferred is None:
            call()
        else:
            self._deferred.append(call)

    def _start_proxy(self, trainer: LocalTrainer, replacement: bool) -> None:
        def on_message(epoch: int, message: object) -> None:
            self._after_pause(lambda: self._on_message(trainer, epoch, message, replacement))

        def on_exit() -> None:
            on_message(trainer.shared.epoch, messages.Failed(FaultKind.KILL, proxy.how_ended))

        shared = trainer.shared
        shared.activity, shared.draining, shared.issuing, shared.setup = lib.MG_WAITING, 0, 0, 0
        trainer.started = time.monotonic(), shared.progress
        devices = self.gpus.shown_to_proxy(trainer.borrowed_gpus or trainer.gpus)
        is_sharing = trainer.is_sharing or bool(trainer.borrowed_gpus)
        variables = environment.for_proxy(
            trainer.environment, devices, self._machine, shared.epoch, is_sharing
        )
        stores = trainer.private_stores, trainer.pool, self._board
        choices = self._choices[trainer.pid] if replacement else {}
        every = self.settings.sdc_every
        inspection: messages.Inspection = "always" if isinstance(every, int) else every
        rest = replacement, choices, inspection
        start = messages.Start(
            variables,
            *trainer.shared_files,
            *stores,
            *rest,
            binding=trainer.binding,
            kept_messages=trainer.kept_messages,
            hot_rows=trainer.hot_rows,
        )
        if not trainer.hosted:
            proxy = self._start_here(trainer, start, on_message, on_exit)
        elif mirror := self.mirrors.get(trainer, trainer.hosted.node):
            self._setups.pop(trainer, None)
            proxy = mirror.start_proxy(trainer.hosted.gpu, start, on_message, on_exit)
        else:
            on_message(shared.epoch, messages.Failed(FaultKind.KILL, "its host cannot be reached"))
            return
        trainer.proxy, trainer.proxy_pid = proxy, proxy.pid
        for message in filter(None, (trainer.armed, trainer.abort)):
            proxy.send(message)

    def _start_here(
        self,
        trainer: LocalTrainer,
        start: messages.Start,
        on_message: Callable[[int, object], None],
        on_exit: Callable[[], None],
    ) -> ProxyProcess:
        self._setups[trainer] = Setup(start.environment, trainer.libraries, trainer.binding)
        standby = self._standby.take(self._setups[trainer], start.replacement)
        if trainer.must_be_local or not debug_switches.is_mirrored():
            return ProxyProcess(standby, start, on_message, on_exit)
        if trainer not in self._loopbacks:
            self._loopbacks[trainer] = Loopback(trainer.log_bytes, self._spill_dir)
        proxy = LoopbackProxy(self._loopbacks[trainer], standby, start, on_message, on_exit)
        proxy.guest.begin_in(trainer.shared.epoch)
        return proxy

    def _on_message(self, trainer: LocalTrainer, epoch: int, message: object, is_replacement: bool) -> None:
        if self.trainers.get(trainer.number) is not trainer:
            return
        if isinstance(message, messages.Report) and epoch == trainer.shared.epoch:
            trainer.abort = None
        elif isinstance(message, messages.CaughtUp):
            self._recovering.discard(trainer)
        match message:
            case messages.Chose(question, answer):
                self._choices[trainer.pid][question] = answer
            case messages.Unpinned(reason):
                self.listener.note("unpinned", **who(trainer), reason=reason)
            case mirroring.Filled(sent_bytes, found_bytes):
                if mirror := _mirror_of(trainer):
                    sizes = {"sent_bytes": sent_bytes, "found_bytes": found_bytes}
                    self.listener.note("mirror_filled", **who(trainer), host=mirror.name, **sizes)
            case mirroring.Exposed() if trainer.proxy:
                trainer.must_be_local, trainer.proxy.how_ended = (
                    True,
                    f"its remote proxy {CANNOT_REACH_PINNED}",
                )
            case messages.AddressRefused(detail):
                self._try_another_proxy(trainer, detail, is_replacement)
            case messages.Injected():
                self._on_injected(trainer, epoch, message)
            case messages.Failed():
                self._report_failure(trainer, epoch, message)
            case _:
                self.listener.hear(trainer, epoch, trainer.for_coordinator(message))

    def _on_injected(self, trainer: LocalTrainer, epoch: int, injected: messages.Injected) -> None:
        faults = dict(trainer.armed.faults)
        fault = faults.pop(injected.fault, None)
        trainer.injected.add(injected.fault)
        trainer.armed = dataclasses.replace(trainer.armed, faults=faults)
        self.listener.hear(trainer, epoch, injected)
        if fault and fault.kind == "lost" and (mirror := _mirror_of(trainer)):
            mirror.strike(is_lost=True)
        elif fault and fault.kind == "lost":
            self._lose_gpu(trainer.gpus_in_use[0])
        elif fault and fault.kind == "trainer":
            trainer.exit_watcher.kill()

    def _try_another_proxy(self, trainer: LocalTrainer, detail: str, is_replacement: bool) -> None:
        """The driver takes an address as a hint. The proxy had done nothing yet, so this is no recovery."""
        trainer.address_misses += 1
        if trainer.address_misses == _ADDRESS_TRIES:
            self.stop_for(trainer.pid, f"no proxy could reserve the device addresses: {detail}")
            return
        self._end_proxy(trainer)
        self._start_proxy(trainer, is_replacement or trainer.abort is not None)

    def _report(self, trainer: LocalTrainer, message: object) -> None:
        self.listener.hear(trainer, trainer.shared.epoch, message)

    def _report_failure(self, trainer: LocalTrainer, epoch: int, failed: messages.Failed) -> None:
        self.listener.hear(trainer, epoch, self._gpu_errors.label(trainer, failed, self.trainers.values()))

    def _users_of(self, gpu: int) -> list[LocalTrainer]:
        """The ranks first."""
        users = (trainer for trainer in self.trainers.values() if gpu in trainer.gpus_in_use)
        users = (trainer for trainer in users if not trainer.hosted)
        return sorted(users, key=lambda trainer: trainer.is_helper)

    def _lose_gpu(self, gpu: int) -> None:
        self.gpus.retire(gpu, "is lost")
        self._on_gpu_lost(gpu, "NVML can no longer reach it")

    def _on_gpu_lost(self, gpu: int, detail: str) -> None:
        self.guests.tell(mirroring.GpuNews(gpu, detail, is_lost=True))
        self._fail_all(lambda: self._users_of(gpu), detail)

    def _fail_all(self, users: Callable[[], list[LocalTrainer]], detail: str) -> None:
        def report() -> None:
            for trainer in users():
                # One whose proxy is being replaced is yet to be given a GPU.
                if not (trainer.proxy and trainer.proxy.is_killed):
                    self._report_failure(
                        trainer, trainer.shared.epoch, messages.Failed(FaultKind.LOST, detail)
                    )

        self._after_pause(report)

    def _on_gpu_warning(self, gpu: int, detail: str) -> None:
        self.guests.tell(mirroring.GpuNews(gpu, detail, is_lost=False))
        for trainer in self._users_of(gpu):
            self._warn(trainer, gpu, detail)

    def _warn(self, trainer: LocalTrainer, gpu: int, detail: str) -> None:
        trainer.send(messages.Probe())
        self._report(trainer, orders.Warned(gpu, detail))

    def _on_hosts_news(self, trainer: LocalTrainer, news: mirroring.GpuNews) -> None:
        if news.is_lost:
            self._fail_all(lambda: [trainer] * (trainer.number in self.trainers), news.detail)
        else:
            self._warn(trainer, news.gpu, news.detail)

    async def _keep_up(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if self._deferred is not None:
                continue
            for trainer in list(self.trainers.values()):
                self._check_start(trainer)
                if trainer not in self._recovering and self.gpu_allocator.must_leave(trainer):
                    self._recovering.add(trainer)
                    self._report(trainer, orders.NeedsGpu())
            self._limit_logs()
            if not self._recovering and any(each.shared.step for each in self.trainers.values()):
                self._standby.refill(self._next_setups(), self.gpus.healthy())

    def _next_setups(self) -> Iterator[tuple[int, Setup]]:
        """What each rank's next proxy would get, by the pid of this one. A GPU may have been lost since."""
        for trainer, setup in self._setups.items():
            if not trainer.is_helper:
                variables = {**setup.environment, **self.gpus.shown_to_proxy(trainer.gpus)}
                yield trainer.proxy_pid, setup._replace(environment=variables)

    def _limit_logs(self) -> None:
        """To what host memory can spare. A log at its limit waits, and is trimmed."""
        if not (trainers := self.trainers.values()):
            return
        spare = memory.spare_memory()
        held = sum(min(each.shared.tail - each.shared.head, each.log_bytes) for each in trainers)
        held += sum(each.log_pages.kept_bytes for each in trainers)
        limit = memory.log_limit(spare, held, len(trainers))
        for trainer in trainers:
            trainer.limit_log(limit)
        if spare < 0 and not self._has_told_of_low_memory:
            self._has_told_of_low_memory, available = True, memory.available_memory()
            self.listener.note("low_memory", available_bytes=available)
            say(
                f"only {memory.format_size(available)} of host memory is available;"
                " while that lasts, logs are kept short and snapshots take no more of it"
            )

    def _check_start(self, trainer: LocalTrainer) -> None:
        if trainer.started is None:
            return
        (started, progress), shared = trainer.started, trainer.shared
        if shared.progress != progress:
            trainer.started, trainer.address_misses = None, 0
        elif time.monotonic() - started > _START_SECONDS and shared.activity == lib.MG_WAITING:
            trainer.started = None
            if trainer not in self._recovering:  # a recovery has its own deadline
                detail = f"no progress for {_START_SECONDS:g} s"
                self._report(trainer, messages.Failed(FaultKind.HANG, detail))

    def _end_proxy(self, trainer: LocalTrainer) -> None:
        async def reap(proxy: ProxyProcess) -> None:
            await proxy.wait(_EXIT_SECONDS)

        if trainer.proxy:
            trainer.proxy.kill()
            self._endings.start(reap(trainer.proxy))
