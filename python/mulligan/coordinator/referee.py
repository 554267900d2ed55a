"""Hears every trainer's news, and hands each piece to the part that decides on it."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from mulligan._native import lib
from mulligan.coordinator.groups import Groups
from mulligan.coordinator.rendezvous import Rendezvous
from mulligan.coordinator.sdc.triage import Suspicion, Triage
from mulligan.coordinator.steps.gate_driver import GateDriver
from mulligan.coordinator.steps.quiesce import Quiesce
from mulligan.coordinator.steps.snapshot_policy import SnapshotPolicy
from mulligan.coordinator.steps.stalls import Stalls
from mulligan.coordinator.steps.stragglers import Stragglers
from mulligan.coordinator.steps.validation import Validations
from mulligan.job.settings import Settings
from mulligan.protocol import messages, orders
from mulligan.protocol.gate import Gates
from mulligan.protocol.points import Seal
from mulligan.protocol.trainer import Trainer

_TICK_SECONDS, _QUICK_TICK_SECONDS, _IDLE_TICK_SECONDS = 0.05, 0.005, 0.5
_RESTS_PER_REVIEW = 9  # so that reviews of thousands of ranks leave most of the time to their news
_MAY_START_A_RECOVERY = (messages.Mark, messages.WeightsRead, messages.NanHeld, messages.Validated)


class Listener(Protocol):
    """The coordinator."""

    def note(self, event: str, **fields: object) -> None: ...
    def stop(self, reason: str) -> None: ...
    def on_named(self, trainer: Trainer) -> None: ...
    def on_exit(self, trainer: Trainer, was_told: bool) -> None: ...
    def on_warning(self) -> None: ...
    def on_ended(self, trainer: Trainer) -> None: ...
    def on_fault(self, trainer: Trainer, failed: messages.Failed) -> None: ...
    def on_suspicion(self, suspicion: Suspicion) -> None: ...
    def on_straggler(self, trainer: Trainer) -> None: ...
    def on_message(self, trainer: Trainer, message: object) -> None: ...


class Referee:
    def __init__(self, settings: Settings, listener: Listener) -> None:
        self._settings, self._listener = settings, listener
        self.trainers: dict[int, Trainer] = {}
        self._groups = Groups(self.trainers)
        self.gates = Gates()
        self.quiesce = Quiesce()
        self.snapshot_policy = SnapshotPolicy(settings, self.gates, self.quiesce)
        self.triage = Triage(self.gates, listener.note, listener.on_suspicion)
        self.validations = Validations(
            settings, self.gates, self.snapshot_policy, self.quiesce, self.triage, listener.note
        )
        self.gate_driver = GateDriver(
            self.gates,
            self.snapshot_policy,
            self.quiesce,
            self.triage,
            self.validations,
            has_board=not settings.cluster,
        )
        self.stragglers = Stragglers(listener.on_straggler)
        self.stalls = Stalls(settings.hang_timeout, self.starts_of, listener.note)
        self.recovering: set[int] = set()
        self.aborting: set[int] = set()
        """Those in the first phase of a recovery, which has a deadline of its own."""
        self._pauses = 0
        self._rendezvous = Rendezvous()
        self._unnamed: list[Trainer] = []
        self._attention = asyncio.Event()
        self._monitor = asyncio.create_task(self._monitor_groups())
        self._monitor.add_done_callback(lambda task: task.cancelled() or task.result())

    def close(self) -> None:
        self._monitor.cancel()
        for trainer in list(self.trainers.values()):
            self._retire(trainer)

    def discard(self) -> None:
        """Forgets every trainer, without a word to the coordinator or the nodes: the job is being rewound."""
        for trainer in list(self.trainers.values()):
            self._forget(trainer)
        self.recovering, self.aborting = set(), set()

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """Meanwhile no rank is expected to move."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            for trainer in self.trainers.values():
                self.stalls.reset(trainer)

    @property
    def is_blind(self) -> bool:
        """Whether a rank that seems to stand still may be doing so for no fault of its own."""
        return self._pauses > 0

    def has_moved_on(self, trainer: Trainer) -> bool:
        """Whether it has run an update since its point."""
        point = self.gates.holdings[trainer.number].point
        return point is not None and trainer.shared.step > point.step

    def admit(self, trainer: Trainer, standing: orders.PersistedRankState) -> None:
        self.trainers[trainer.number] = trainer
        self.gates.holdings[trainer.number] = standing.holdings
        trainer.protection.take_over(standing)
        if standing.holdings.snapshot is None or standing.holdings.snapshot.position:
            trainer.protection.reason = "no step has run since it was resumed"
        self._groups.forget()
        if not trainer.is_named:
            self._unnamed.append(trainer)
        self._name(trainer)

    def group_of(self, trainers: Iterable[Trainer]) -> list[Trainer]:
        return self._groups.of(trainers)

    def groups(self) -> list[list[Trainer]]:
        return self._groups.all()

    def starts_of(self, trainer: Trainer) -> tuple[tuple[int, int], ...]:
        """The position and step of each of its points."""
        held = self.gates.holdings[trainer.number]
        return tuple(
            (point.position, point.iteration.number) for point in (held.point, held.snapshot) if point
        )

    def freeze(self, group: Sequence[Trainer], epoch: int) -> None:
        """Once `settle` has returned, nothing that these ranks compute is delivered or committed."""
        before = [member.shared.epoch for member in group]
        for member in group:
            member.host.order(orders.Fence(member.number, epoch))
            self.stalls.reset(member)
        # A rank that has seen every arrival on the board has begun its update, so the gate must open.
        with self.gate_driver.last_arrivals():
            for member, current in zip(group, before, strict=True):
                for sent_in, message in member.unheard():
                    counts = sent_in == current and not isinstance(message, _MAY_START_A_RECOVERY)
                    self.hear(member, epoch if counts else sent_in, message)
        self.gate_driver.freeze(group)
        self._rendezvous.withdraw({member.number for member in group})

    async def settle(self) -> None:
        """Until every node has carried out its orders, and the gate is ours. Only then may a rank abort."""

    def hear(self, trainer: Trainer, epoch: int, message: object) -> None:
        if trainer.number not in self.trainers:
            return
        current = epoch == trainer.shared.epoch
        match message:
            case messages.Stop(reason):
                self._listener.stop(f"rank {trainer.rank}: {reason}")
            case messages.Unreplayable(reason):
                trainer.protection.unreplayable = reason
                self._listener.note("unprotected", ranks=[trainer.rank], reason=reason)
            case Seal():
                self.gates.seal(trainer.number, message)
            case messages.Sealed(position, sums):
                if (point := self.gates.holdings[trainer.number].point) and point.position == position:
                    self.gates.seal(trainer.number, Seal(point, sums, True))
            case messages.Failed("damage") if current:
                if not self.triage.suspicion_of(group := self.group_of([trainer])):
                    self.validations.abandon(group)
                self._listener.on_fault(trainer, message)
            case messages.Failed(kind) if current or kind in ("sticky", "kill", "lost", "driver"):
                self._listener.on_fault(trainer, message)
            case messages.Struck() | orders.GpuAvailable():
                self._listener.on_message(trainer, message)
            case orders.Ended(wait_status, was_told):
                trainer.alive, trainer.wait_status = False, wait_status
                self._attention.set()
                self._listener.on_exit(trainer, was_told)
            case orders.Warned(gpu, detail):
                if self.snapshot_policy.warn(trainer):
                    self._listener.note("warning", ranks=[trainer.rank], gpu=gpu, detail=detail)
                    self._listener.on_warning()
            case messages.Mark() if not current:
                self.triage.on_late_mark(trainer, message)
            case _ if current:  # and not begun before a freeze
                self._hear_current(trainer, message)

    def _hear_current(self, trainer: Trainer, message: object) -> None:
        match message:
            case messages.Mark():
                if message.is_new_model:
                    trainer.protection.begin_model(message.step)
                self.triage.on_mark(trainer, message, self.group_of([trainer]))
            case messages.WeightsRead():
                self.triage.on_weights_read(trainer, message, self.group_of([trainer]))
            case messages.NanHeld():
                self.triage.on_nan_held(trainer, message, self.group_of([trainer]))
            case messages.Join():
                self._join(trainer, message)
            case messages.Approach():
                self.gate_driver.approach(trainer, message)
            case messages.Arrived():
                self._hear_current(trainer, self.gate_driver.complete(trainer, message))
            case messages.Arrival():
                self._listener.on_message(trainer, message)
                self.gate_driver.arrive(trainer, message, self.group_of([trainer]))
                if trainer.number in self.gates.waiting:
                    self._attention.set()
            case messages.Saved():
                self.gate_driver.saved(trainer, message, group := self.group_of([trainer]))
                if trainer.number not in self.gates.saving:
                    self.snapshot_policy.report(group, self._listener.note)
            case messages.Validated():
                self.validations.on_validated(trainer, message, self.group_of([trainer]))
            case _:
                self._listener.on_message(trainer, message)

    def _name(self, trainer: Trainer) -> None:
        """A process whose launcher gave it no rank takes a free number, until a communicator gives it one."""
        renamed = [trainer]
        self._unnamed = [each for each in self._unnamed if not each.is_named and each.number in self.trainers]
        if self._unnamed:
            taken = {each.rank for each in self.trainers.values() if each.is_named and each.alive}
            homeless = []
            for other in self._unnamed:
                if other.rank < 0 or other.rank in taken:
                    homeless.append(other)
                elif other.alive:
                    taken.add(other.rank)
            free = (rank for rank in itertools.count() if rank not in taken)
            for other in homeless:
                other.rank = next(free)
            renamed += homeless
        for each in dict.fromkeys(renamed):
            each.host.order(orders.Rename(each.number, each.rank, each.is_named, each.world_size))
            self._listener.on_named(each)

    def _join(self, trainer: Trainer, join: messages.Join) -> None:
        if join.slot is not None:
            if (known := trainer.communicators.get(join.slot)) is None or known.name != join.name:
                self._groups.forget()
            trainer.communicators[join.slot] = join
            if not trainer.is_named and join.size > 1:
                trainer.rank, trainer.is_named, trainer.world_size = join.rank, True, join.size
                self._name(trainer)
            local = trainer.local_size
            if not self._settings.cluster and trainer.world_size and local and join.size > local:
                self._listener.stop(
                    f"a communicator spans {join.size} ranks and this node has {local};"
                    " give `mulligan run` --nnodes, --node-rank and --coordinator on every node"
                )
        for number, joined in self._rendezvous.join(trainer.number, join).items():
            self.trainers[number].send(joined)

    async def _monitor_groups(self) -> None:
        tick, marks = _TICK_SECONDS, list[int]()
        while True:
            now, hurry = time.monotonic(), False
            shared = [trainer.shared for trainer in self.trainers.values()]
            before, marks = marks, [each.tail + each.progress for each in shared]
            is_idle = marks == before and all(each.activity == lib.MG_IDLE for each in shared)
            tick = min(1.25 * tick, _IDLE_TICK_SECONDS) if is_idle else _TICK_SECONDS
            for group in self.groups():
                hurry |= any(
                    m.number in self.gates.waiting or self.snapshot_policy.is_pressed(m) for m in group
                )
                if not (self.is_blind or any(member.number in self.aborting for member in group)):
                    self._review(group, now)
            rest = min(_RESTS_PER_REVIEW * (time.monotonic() - now), _IDLE_TICK_SECONDS)
            await asyncio.sleep(max(_QUICK_TICK_SECONDS, rest))
            self._attention.clear()
            if not hurry:
                timer = asyncio.get_running_loop().call_later(tick, self._attention.set)
                await self._attention.wait()
                timer.cancel()

    def _review(self, group: Sequence[Trainer], now: float) -> None:
        if not any(member.number in self.recovering for member in group):
            # A rank that has finished stays until its group has: the others may need its weights and its log.
            if not any(member.alive for member in group):
                for member in group:
                    self._retire(member)
                return
            self.snapshot_policy.review(group, now)
            self.stragglers.review(group, now)
        self.triage.review(group)
        self.gate_driver.review(group, now)
        self._find_hangs(group, now)

    def _find_hangs(self, group: Sequence[Trainer], now: float) -> None:
        is_recovering = any(member.number in self.recovering for member in group)
        for member, timeout in self.stalls.hung(group, now, is_recovering).items():
            if not self.stalls.is_excused(member):  # along with the rank before it
                self._listener.on_fault(member, messages.Failed("hang", f"no progress for {timeout:g} s"))

    def _retire(self, trainer: Trainer) -> None:
        self._listener.on_ended(trainer)
        self._forget(trainer)
        trainer.host.order(orders.Remove(trainer.number))

    def _forget(self, trainer: Trainer) -> None:
        self.gate_driver.freeze([trainer])
        self._rendezvous.withdraw([trainer.number])
        self.stalls.reset(trainer)
        self.triage.forget(trainer)
        self.stragglers.forget(trainer)
        del self.trainers[trainer.number], self.gates.holdings[trainer.number]
        self._groups.forget()
