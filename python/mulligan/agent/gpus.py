"""Knows which GPUs are healthy, spare or retired, from what NVML last said. Nothing here waits for NVML."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from mulligan.agent import health
from mulligan.agent.bad_gpu_hook import BadGpuHook
from mulligan.agent.health import GpuReading, Health
from mulligan.job import device_numbers
from mulligan.job.machine import Machine
from mulligan.protocol.orders import HealthyGpu

_IS_LOST, _NEEDS_RESET = "is lost", "needs a reset"
_STRIKES, _STRIKE_WINDOW_SECONDS = 3, 3600.0
_LEAVING_SECONDS = 10.0  # for which NVML may still show a proxy that has been ended

_Report = Callable[[int, str], None]
"""Is given a GPU, and what NVML said of it."""


class Gpus:
    def __init__(self, machine: Machine, hook: BadGpuHook, on_lost: _Report, on_warning: _Report) -> None:
        """After a warning, a context on that GPU may be broken."""
        self._machine, self._hook, self._on_lost, self._on_warning = machine, hook, on_lost, on_warning
        self.uuids = machine.gpus
        self._xids: dict[int, int] = {}
        self._readings = [GpuReading() for _ in machine.gpus]
        self._assumed_models: dict[int, str] = {}
        self._reported: set[int] = set()
        self._spares = list(machine.spares)
        self.retired: dict[int, str] = {}
        self.abandoned: set[int] = set()
        """Retired ones that a trainer has had to leave, with no spare to take their place."""
        self._stand_ins: dict[int, int] = {}
        self._known_as = list(range(len(machine.gpus)))
        """The GPU that a new process gets for each index."""
        self.in_use: Callable[[], Collection[int]] = tuple
        """By the job's proxies."""
        self._ours_until: dict[int, float] = {}
        self._strikes: defaultdict[int, list[float]] = defaultdict(list)
        self._health = Health(machine.gpus, self._on_reading, self._on_xid)

    def close(self) -> None:
        self._health.close()

    async def examine(self) -> None:
        """Before a GPU is chosen, or is used again after a fault."""
        await self._health.refresh(gpu for gpu in self._machine.visible if gpu not in self.retired)

    def retire(self, gpu: int, reason: str) -> None:
        """Only the first reason is kept."""
        if gpu not in self.retired:
            self.retired[gpu] = reason
            self._hook.report(gpu, self._xids.get(gpu), f"it {reason}", retired=True)

    def strike(self, gpu: int) -> None:
        """Counts a hardware fault against a GPU."""
        now = time.monotonic()
        self._strikes[gpu] = [*(t for t in self._strikes[gpu] if now - t < _STRIKE_WINDOW_SECONDS), now]
        if len(self._strikes[gpu]) >= _STRIKES:
            self.retire(gpu, f"failed {_STRIKES} times within an hour")

    def stand_in(self, gpu: int) -> int:
        """The one that has already taken this GPU's place, or else the GPU."""
        return self._known_as[gpu]

    def occupied(self) -> list[int]:
        """The healthy ones on which only others compute: another job, or a process without the shim."""
        now, in_use = time.monotonic(), self.in_use()
        busy = (gpu for gpu in self.healthy() if self._readings[gpu].is_busy and gpu not in in_use)
        return sorted(gpu for gpu in busy if now > self._ours_until.get(gpu, 0))

    def usable(self, gpu: int) -> int | None:
        """The GPU itself, or the spare that takes its place. None if there is none that is not in use."""
        while gpu in self.retired or self._readings[gpu].is_unreadable:
            self.retire(gpu, _IS_LOST)
            if gpu not in self._stand_ins:
                taken = {*self.in_use(), *self.occupied()}
                if (spare := next((each for each in self._spares if each not in taken), None)) is None:
                    self.abandoned.add(gpu)
                    return None
                self._replace(gpu, spare)
            gpu = self._stand_ins[gpu]
        return gpu

    def model(self, gpu: int) -> str:
        """Empty if NVML cannot tell."""
        return self._readings[gpu].model or self._assumed_models.get(gpu, "")

    def free_bytes(self, gpu: int) -> int | None:
        return self._readings[gpu].free_bytes

    def known_uuids(self) -> list[str]:
        """By the indices that trainers use, which know a spare as the GPU that it replaced.

        A healthy one answers for a lost one whose rank has gone elsewhere, since an error may end its script.
        """
        lost = (gpu for gpu in self.abandoned if self.retired[gpu] == _IS_LOST)
        answering = {gpu: other for gpu in lost for other in self.healthy()[:1]}
        return [self.uuids[answering.get(gpu, gpu)] for gpu in self._known_as]

    def healthy(self) -> list[int]:
        """The GPUs that the job may use, with the spares last."""
        visible = (gpu for gpu in self._machine.visible if gpu not in self.retired)
        good = (gpu for gpu in visible if not self._readings[gpu].is_unreadable)
        return sorted(good, key=lambda gpu: gpu in self._spares)

    def is_spare(self, gpu: int) -> bool:
        return gpu in self._spares

    def broken(self) -> list[int]:
        """The job's other GPUs."""
        return [gpu for gpu in self._machine.visible if gpu not in self.healthy()]

    def shown_to_proxy(self, gpus: Sequence[int]) -> dict[str, str]:
        """The variables that give a new proxy these GPUs as its devices."""
        broken = {self.uuids[gpu] for gpu in gpus if gpu in self.retired or self._readings[gpu].is_unreadable}
        lost = {
            self.uuids[gpu]
            for gpu in gpus
            if self._readings[gpu].is_lost or self.retired.get(gpu) == _IS_LOST
        }
        return device_numbers.variables([self.uuids[gpu] for gpu in gpus], broken, lost)

    def describe(self) -> tuple[HealthyGpu, ...]:
        readings, occupied = ((gpu, self._readings[gpu]) for gpu in self.healthy()), self.occupied()
        return tuple(
            HealthyGpu(gpu, each.model, each.memory, gpu in self._spares, gpu in occupied)
            for gpu, each in readings
        )

    def assume_model(self, gpu: int, model: str) -> None:
        """Of a broken GPU, which a rank has only so that it gets one like that of its checkpoint."""
        self._assumed_models[gpu] = model

    def note_move(self, old: int, new: int) -> None:
        """The new GPU is no longer a spare. The old one becomes a spare, if it is healthy."""
        self._stand_ins.pop(new, None)
        if new == old and new in self._spares:
            self._spares.remove(new)
        elif new in self._spares:
            self._replace(old, new)
            if old in self.healthy():
                self._spares.append(old)

    def exchange(self, broken: int, unused: int) -> None:
        """So a new process that asks for the second gets the first, and must move as if it had lost it."""
        self._known_as = [{broken: unused, unused: broken}.get(gpu, gpu) for gpu in self._known_as]
        self.abandoned.add(broken)

    def _replace(self, gpu: int, spare: int) -> None:
        self._spares.remove(spare)
        self._stand_ins.pop(spare, None)
        self._stand_ins[gpu] = spare
        self._known_as = [spare if each == gpu else each for each in self._known_as]

    def _on_reading(self, gpu: int, reading: GpuReading) -> None:
        last, self._readings[gpu] = self._readings[gpu], reading
        if reading.is_lost or not reading.is_busy:
            self._ours_until.pop(gpu, None)
        elif gpu in self.in_use():
            self._ours_until[gpu] = time.monotonic() + _LEAVING_SECONDS
        if reading.is_lost and not last.is_lost:
            self._lose(gpu, _IS_LOST, "NVML can no longer reach it")
        elif reading.is_unreadable and not last.is_unreadable:  # a context that it still has may go on
            self._on_warning(gpu, "NVML gives an error for every question about it")
        elif (last.is_lost or last.is_unreadable) and not (reading.is_lost or reading.is_unreadable):
            self._take_back(gpu, _IS_LOST)
        if reading.needs_reset:  # a context that it still has may go on
            self._rule_out(gpu, _NEEDS_RESET)
        elif last.needs_reset:
            self._take_back(gpu, _NEEDS_RESET)
        before, count = last.corrected_errors, reading.corrected_errors
        if before is not None and count is not None and count > before:
            self._on_warning(gpu, f"its count of corrected ECC errors rose from {before} to {count}")

    def _on_xid(self, gpu: int, xid: int) -> None:
        detail = f"Xid {xid}"
        if xid == health.FELL_OFF_THE_BUS or xid in health.NEEDS_RESET:
            self._xids[gpu] = xid
            self._lose(gpu, _IS_LOST if xid == health.FELL_OFF_THE_BUS else _NEEDS_RESET, detail)
        elif xid not in health.IGNORED_XIDS:
            if xid in health.HARDWARE_ERRORS and gpu in self._machine.visible:
                self._xids[gpu] = xid
                self._hook.report(gpu, xid, detail, gpu in self.retired)
            self._on_warning(gpu, detail)

    def _rule_out(self, gpu: int, reason: str) -> None:
        if gpu in self._machine.visible:
            self.retire(gpu, reason)
        else:  # another job's, unless the script has made it visible to itself
            self.retired.setdefault(gpu, reason)

    def _lose(self, gpu: int, reason: str, detail: str) -> None:
        """One failure shows in several ways, and is reported only the first time."""
        self._rule_out(gpu, reason)
        if gpu in self._machine.visible:  # its Xid may arrive after another symptom
            self._hook.report(gpu, self._xids.get(gpu), detail, retired=True)
        if gpu not in self._reported:
            self._reported.add(gpu)
            self._on_lost(gpu, detail)

    def _take_back(self, gpu: int, cured: str) -> None:
        """NVML can reach the GPU again, or it has been reset. Only a rank that moves to it will use it."""
        if self.retired.get(gpu) == cured:
            del self.retired[gpu]
            self.abandoned.discard(gpu)
            self._reported.discard(gpu)
            if gpu in self._stand_ins and gpu not in self._spares:
                self._spares.append(gpu)
