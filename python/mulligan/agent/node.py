"""The agent itself: this node's trainers and proxies, and the messages between them."""

import asyncio
import contextlib
import os
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Protocol

from mulligan import messages
from mulligan._native import lib
from mulligan.agent import environment
from mulligan.agent.alarm import Alarm
from mulligan.agent.doorway import Doorway
from mulligan.agent.gates import Gates
from mulligan.agent.gpus import Gpus
from mulligan.agent.halts import Halts
from mulligan.agent.inquiries import Case, Inquiries
from mulligan.agent.keeper import Keeper
from mulligan.agent.lifeline import Lifeline
from mulligan.agent.meetings import Meetings
from mulligan.agent.pauses import Pauses
from mulligan.agent.proxy_process import ProxyProcess
from mulligan.agent.rendezvous import Rendezvous
from mulligan.agent.reserve import Reserve
from mulligan.agent.stalls import Stalls
from mulligan.agent.stragglers import Stragglers
from mulligan.agent.trainer import Attach, SharedFiles, Trainer, memory_file, new_files
from mulligan.agent.trials import Trials
from mulligan.channel import BOARD_BYTES
from mulligan.errors import MulliganError
from mulligan.machine import Machine
from mulligan.points import Holdings, Seal
from mulligan.settings import Settings

_TICK_SECONDS, _QUICK_TICK_SECONDS, _IDLE_TICK_SECONDS = 0.05, 0.005, 0.5
_ADDRESS_TRIES = 20
_START_SECONDS = 120.0
_EXIT_SECONDS = 10.0
_MAY_START_A_RECOVERY = (messages.Mark, messages.Export, messages.Doubt, messages.Rehearsed)


class Listener(Protocol):
    """The coordinator."""

    def note(self, event: str, **fields: object) -> None: ...
    def stop(self, reason: str) -> None: ...
    def on_named(self, trainer: Trainer) -> None: ...
    def on_proxy(self, trainer: Trainer) -> None: ...
    def on_exit(self, trainer: Trainer) -> None: ...
    def on_warning(self) -> None: ...
    def on_ended(self, trainer: Trainer) -> None: ...
    def on_fault(self, trainer: Trainer, failed: messages.Failed) -> None: ...
    def on_case(self, case: Case) -> None: ...
    def on_straggler(self, trainer: Trainer) -> None: ...
    def on_message(self, trainer: Trainer, message: object) -> None: ...


class Node:
    def __init__(self, settings: Settings, machine: Machine, listener: Listener) -> None:
        self._settings, self._machine, self._listener = settings, machine, listener
        self.trainers: dict[int, Trainer] = {}
        self.gates = Gates()
        self.halts = Halts()
        self.keeper = Keeper(settings, self.gates, self.halts, lambda: len(self.trainers))
        self.inquiries = Inquiries(self.gates, listener.note, listener.on_case)
        self.trials = Trials(settings, self.gates, self.keeper, self.halts, self.inquiries, listener.note)
        self.meetings = Meetings(self.gates, self.keeper, self.halts, self.inquiries, self.trials)
        self.stragglers = Stragglers(listener.on_straggler)
        self.stalls = Stalls(settings.hang_timeout, self.latest_position, listener.note)
        self._alarm = Alarm(settings.on_bad_gpu, machine.gpus, listener.note)
        self.gpus = Gpus(machine, self._alarm, self._on_gpu_trouble, self._on_gpu_warning)
        self.recovering: set[int] = set()
        self.aborting: set[int] = set()
        """Those in the first phase of a recovery, which has a deadline of its own."""
        self._pauses = Pauses()
        self._rendezvous = Rendezvous()
        self._reserve = Reserve()
        self._choices: defaultdict[int, dict[bytes, bytes]] = defaultdict(dict)
        self._attached = 0
        self._board = memory_file("board", BOARD_BYTES)
        self._address_misses: dict[int, int] = {}
        self._endings: set[asyncio.Task[None]] = set()
        self._attention = asyncio.Event()
        self._doorway = Doorway(settings.job_dir, self._attach, self._stop_for, self.gpus.answer)
        self._monitor = asyncio.create_task(self._monitor_groups())
        self._monitor.add_done_callback(lambda task: task.cancelled() or task.result())

    async def close(self) -> None:
        self._monitor.cancel()
        self._doorway.close()
        self.gpus.close()
        self._reserve.close()
        for trainer in list(self.trainers.values()):
            self._retire(trainer)
        await asyncio.gather(self.await_proxies(), self._alarm.close())
        os.close(self._board)

    def discard(self) -> None:
        """Forgets every trainer, without a word to the coordinator: the job is being rewound."""
        for trainer in list(self.trainers.values()):
            self._remove(trainer)
        self.recovering, self.aborting = set(), set()

    async def await_proxies(self) -> None:
        """Until those that were ended have let go of their GPUs."""
        await asyncio.gather(*self._endings)

    @contextlib.asynccontextmanager
    async def pause(self) -> AsyncIterator[None]:
        try:
            async with self._pauses.pause(self.trainers.values()):
                yield
        finally:
            for trainer in self.trainers.values():
                self.stalls.reset(trainer)

    def admit(self, attach: Attach, files: SharedFiles, lifeline: Lifeline) -> Trainer:
        """A new trainer, or one that CRIU has restored. It has no proxy yet."""
        libraries = environment.libraries_of(attach.pid, self._machine)
        self._attached += 1
        spill_dir = self._settings.spill_dir if self._settings.snapshot_disk else None
        trainer = Trainer(self._attached, attach, files, lifeline, spill_dir)
        trainer.libraries = libraries
        self.trainers[trainer.number] = trainer
        self.gates.holdings[trainer.number] = Holdings()
        return trainer

    def watch(self, trainer: Trainer) -> None:
        """Once the trainer holds its lifeline."""

        def on_end(wait_status: int | None) -> None:
            trainer.alive, trainer.wait_status = False, wait_status
            self._attention.set()
            self._listener.on_exit(trainer)

        trainer.lifeline.watch(trainer.pid, on_end)

    def group_of(self, trainers: Iterable[Trainer]) -> list[Trainer]:
        """All that are tied to these by communicators, however indirectly."""
        group = list(trainers)
        for member in group:
            names = {join.name for join in member.communicators.values()}
            group += [
                other
                for other in self.trainers.values()
                if other not in group and any(join.name in names for join in other.communicators.values())
            ]
        return group

    def latest_position(self, trainer: Trainer) -> int:
        """A recent record boundary that is still in the log."""
        shared, held = trainer.shared, self.gates.holdings[trainer.number]
        starts = [shared.step_start, *(point.position for point in (held.point, held.snapshot) if point)]
        return int(
            max((s for s in starts if shared.head <= s <= shared.dispatched), default=shared.dispatched)
        )

    def freeze(self, group: Sequence[Trainer], epoch: int) -> None:
        """From here nothing that these ranks compute is delivered or committed. Only then may any abort."""
        before = [member.shared.epoch for member in group]
        for member in group:
            lib.mg_freeze(member.shared, epoch)
            self.stalls.reset(member)
        # A rank that has seen every arrival on the board has begun its update, so the gate must open.
        with self.meetings.last_arrivals():
            for member, current in zip(group, before, strict=True):
                unheard = member.proxy.unheard() if member.proxy and not self._pauses.is_active else ()
                for sent_in, message in unheard:
                    counts = sent_in == current and not isinstance(message, _MAY_START_A_RECOVERY)
                    self._on_message(member, epoch if counts else sent_in, message)
        self.meetings.freeze(group)
        self._rendezvous.withdraw([member.number for member in group])

    def start_proxy(self, trainer: Trainer, replacement: bool) -> None:
        def on_message(epoch: int, message: object) -> None:
            self._pauses.outside(lambda: self._on_message(trainer, epoch, message))

        def on_exit() -> None:
            on_message(trainer.shared.epoch, messages.Failed("kill", "its proxy died"))

        shared = trainer.shared
        shared.activity, shared.draining, shared.issuing = lib.MG_WAITING, 0, 0
        trainer.protection.cut = messages.FindCut(False)
        trainer.started = time.monotonic(), shared.progress
        variables = environment.for_proxy(trainer.environment, trainer.gpus, self._machine)
        stores = trainer.private_stores, trainer.pool, self._board
        choices = self._choices[trainer.rank] if replacement else {}
        every = self._settings.sdc_every
        inspection: messages.Inspection = "always" if isinstance(every, int) else every
        start = messages.Start(variables, *trainer.shared_files, *stores, replacement, choices, inspection)
        standby = self._reserve.take(variables, trainer.libraries)
        trainer.proxy = ProxyProcess(standby, start, on_message, on_exit)
        self._listener.on_proxy(trainer)

    async def _attach(self, attach: Attach, hand_over: Callable[[Sequence[int]], None]) -> None:
        while self._pauses.is_active:
            await asyncio.sleep(_QUICK_TICK_SECONDS)
        try:
            trainer = self.admit(attach, new_files(self._settings.log_budget), Lifeline())
        except OSError as error:
            raise MulliganError(f"cannot make a log for process {attach.pid}: {error.strerror}") from None
        trainer.gpus = [self.gpus.stand_in(gpu) for gpu in trainer.gpus]
        self._name(trainer, trainer.rank)
        self.start_proxy(trainer, replacement=False)
        hand_over([*trainer.shared_files, trainer.lifeline.theirs])
        self.watch(trainer)

    def _name(self, trainer: Trainer, rank: int) -> None:
        """A process whose launcher gave it no rank takes a free number, until a communicator gives it one."""
        trainer.rank, trainer.is_named = rank, rank >= 0
        for other in self.trainers.values():
            taken = {each.rank for each in self.trainers.values() if each is not other and each.alive}
            if not other.is_named and (other.rank < 0 or other.rank in taken):
                other.rank = min(set(range(len(taken) + 1)) - taken)
            self._listener.on_named(other)

    def _stop_for(self, pid: int, reason: str) -> None:
        rank = next((trainer.rank for trainer in self.trainers.values() if trainer.pid == pid), None)
        self._listener.stop(reason if rank is None else f"rank {rank}: {reason}")

    def _on_message(self, trainer: Trainer, epoch: int, message: object) -> None:
        if trainer.number not in self.trainers:
            return
        current = epoch == trainer.shared.epoch
        match message:
            case messages.Stop(reason):
                self._stop_for(trainer.pid, reason)
            case messages.Unreplayable(reason):
                trainer.protection.unreplayable = reason
                self._listener.note("unprotected", ranks=[trainer.rank], reason=reason)
            case messages.Chose(question, answer):
                self._choices[trainer.rank][question] = answer
            case Seal():
                self.gates.seal(trainer.number, message)
            case messages.Sealed(position, sums):
                if (point := self.gates.holdings[trainer.number].point) and point.position == position:
                    self.gates.seal(trainer.number, Seal(point, sums, True))
            case messages.Failed("address", detail):
                self._try_another_proxy(trainer, detail)
            case messages.Failed(kind) if current or kind in ("sticky", "kill"):
                self._listener.on_fault(trainer, message)
            case messages.Struck():
                self._listener.on_message(trainer, message)
            case messages.Mark() if not current:
                self.inquiries.on_late_mark(trainer, message)
            case _ if not current:
                pass  # begun before a freeze
            case messages.Mark():
                self.inquiries.on_mark(trainer, message, self.group_of([trainer]))
            case messages.Export(mark):
                self.inquiries.on_export(trainer, mark, self.group_of([trainer]))
            case messages.Doubt():
                self.inquiries.on_doubt(trainer, message, self.group_of([trainer]))
            case messages.Join():
                self._join(trainer, message)
            case messages.Approach():
                self.meetings.approach(trainer, message)
            case messages.Arrived():
                self._on_message(trainer, epoch, self.meetings.complete(trainer, message))
            case messages.Arrival():
                self._listener.on_message(trainer, message)
                self.meetings.arrive(trainer, message, self.group_of([trainer]))
                if trainer.number in self.gates.waiting:
                    self._attention.set()
            case messages.Saved():
                self.meetings.saved(trainer, message, self.group_of([trainer]))
            case messages.Rehearsed():
                self.trials.rehearsed(trainer, message, self.group_of([trainer]))
            case _:
                self._listener.on_message(trainer, message)

    def _join(self, trainer: Trainer, join: messages.Join) -> None:
        if join.slot is not None:
            trainer.communicators[join.slot] = join
            if not trainer.is_named and join.size > 1:
                trainer.world_size = join.size
                self._name(trainer, join.rank)
            if trainer.world_size and trainer.environment.get("LOCAL_WORLD_SIZE", "").isdecimal():
                local = int(trainer.environment["LOCAL_WORLD_SIZE"])
                if join.size > local:
                    self._listener.stop(
                        f"a communicator spans {join.size} ranks and this node has {local};"
                        " Mulligan runs jobs on one node"
                    )
        for number, joined in self._rendezvous.join(trainer.number, join).items():
            self.trainers[number].send(joined)

    def _try_another_proxy(self, trainer: Trainer, detail: str) -> None:
        """The driver takes an address as a hint. The proxy had done nothing yet, so this is no recovery."""
        misses = self._address_misses[trainer.number] = self._address_misses.get(trainer.number, 0) + 1
        if misses == _ADDRESS_TRIES:
            self._stop_for(trainer.pid, f"no proxy could reserve the device addresses: {detail}")
            return
        self._end_proxy(trainer)
        self.start_proxy(trainer, replacement=trainer.number in self.recovering)

    def _on_gpu_trouble(self, gpu: int, kind: str, detail: str) -> None:
        def report() -> None:
            for trainer in list(self.trainers.values()):
                if gpu in trainer.gpus_in_use:
                    self._listener.on_fault(trainer, messages.Failed(kind, detail))

        self._pauses.outside(report)

    def _on_gpu_warning(self, gpu: int, detail: str) -> None:
        users = [trainer for trainer in self.trainers.values() if gpu in trainer.gpus_in_use]
        if warned := self.keeper.warn(users):
            self._listener.note("warning", ranks=sorted(each.rank for each in warned), gpu=gpu, detail=detail)
            self._listener.on_warning()

    async def _monitor_groups(self) -> None:
        tick, marks = _TICK_SECONDS, list[int]()
        while True:
            now, hurry = time.monotonic(), False
            shared = [trainer.shared for trainer in self.trainers.values()]
            before, marks = marks, [each.tail + each.progress for each in shared]
            is_idle = marks == before and all(each.activity == lib.MG_IDLE for each in shared)
            tick = min(1.25 * tick, _IDLE_TICK_SECONDS) if is_idle else _TICK_SECONDS
            unseen = list(self.trainers.values())
            while unseen:
                group = self.group_of(unseen[:1])
                unseen = [trainer for trainer in unseen if trainer not in group]
                hurry |= any(m.number in self.gates.waiting or self.keeper.is_pressed(m) for m in group)
                self._review(group, now)
            if not self.recovering and any(each.shared.step for each in self.trainers.values()):
                self._reserve.refill()
            await asyncio.sleep(_QUICK_TICK_SECONDS)
            self._attention.clear()
            if not hurry:
                timer = asyncio.get_running_loop().call_later(tick, self._attention.set)
                await self._attention.wait()
                timer.cancel()

    def _review(self, group: Sequence[Trainer], now: float) -> None:
        numbers = {member.number for member in group}
        if numbers & self.aborting or self._pauses.is_active:
            return
        if not numbers & self.recovering:
            # A rank that has finished stays until its group has: the others may need its weights and its log.
            if not any(member.alive for member in group):
                for member in group:
                    self._retire(member)
                return
            self.keeper.review(group, now)
            self.stragglers.review(group, now)
        self.inquiries.review(group)
        self.meetings.review(group, now)
        hung = self.stalls.hung(group, now)
        for member in group:
            started, progress = member.started
            if member.shared.progress != progress:
                self._address_misses.pop(member.number, None)
            elif now - started > _START_SECONDS and member.shared.activity == lib.MG_WAITING:
                hung.append(member)
        for member in hung:
            detail = f"no progress for {self._settings.hang_timeout:g} s"
            self._listener.on_fault(member, messages.Failed("hang", detail))

    def _end_proxy(self, trainer: Trainer) -> None:
        async def reap(proxy: ProxyProcess) -> None:
            await proxy.wait(_EXIT_SECONDS)

        if trainer.proxy:
            trainer.proxy.kill()
            task = asyncio.create_task(reap(trainer.proxy))
            self._endings.add(task)
            task.add_done_callback(self._endings.discard)

    def _retire(self, trainer: Trainer) -> None:
        self._listener.on_ended(trainer)
        self._remove(trainer)

    def _remove(self, trainer: Trainer) -> None:
        self._end_proxy(trainer)
        self.meetings.freeze([trainer])
        self._rendezvous.withdraw([trainer.number])
        self.stalls.reset(trainer)
        self.inquiries.forget(trainer)
        self.stragglers.forget(trainer)
        del self.trainers[trainer.number], self.gates.holdings[trainer.number]
        trainer.close()
