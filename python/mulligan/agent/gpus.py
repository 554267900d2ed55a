"""Watches the GPUs through NVML, and knows which are spare and which are retired."""

import asyncio
import contextlib
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable

import pynvml

from mulligan.agent import monitoring
from mulligan.agent.alarm import Alarm
from mulligan.machine import Machine

_PROGRAM_XIDS = {13, 31, 43, 45, 68, 109}  # which its context reports anyway
_WARNING_XIDS = {63, 92}  # a memory row was remapped; many errors were corrected
_FELL_OFF_THE_BUS = 79
_WAIT_MILLISECONDS = 500
_STRIKES, _STRIKE_WINDOW_SECONDS = 3, 3600.0


class Gpus:
    def __init__(
        self,
        machine: Machine,
        alarm: Alarm,
        on_trouble: Callable[[int, str, str], None],
        on_warning: Callable[[int, str], None],
    ) -> None:
        """`on_trouble` is given the GPU, the kind of fault and what NVML said; `on_warning` has no kind."""
        self._machine, self._on_trouble, self._on_warning = machine, on_trouble, on_warning
        self._alarm = alarm
        self._xids: dict[int, int] = {}
        self._corrected: dict[int, int] = {}
        self._spares = list(machine.spares)
        self.retired: dict[int, str] = {}
        self._stand_ins: dict[int, int] = {}
        self._strikes: defaultdict[int, list[float]] = defaultdict(list)
        self._loop = asyncio.get_running_loop()
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="nvml", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def retire(self, gpu: int, reason: str) -> None:
        """The first reason stands."""
        if gpu not in self.retired:
            self.retired[gpu] = reason
            self._alarm.sound(gpu, self._xids.get(gpu), f"it {reason}", retired=True)

    def strike(self, gpu: int) -> None:
        """Counts a failure of the hardware's own."""
        now = time.monotonic()
        self._strikes[gpu] = [*(t for t in self._strikes[gpu] if now - t < _STRIKE_WINDOW_SECONDS), now]
        if len(self._strikes[gpu]) >= _STRIKES:
            self.retire(gpu, f"failed {_STRIKES} times within an hour")

    def stand_in(self, gpu: int) -> int:
        """The spare that has already taken this GPU's place, or else the GPU."""
        while gpu in self._stand_ins:
            gpu = self._stand_ins[gpu]
        return gpu

    def usable(self, gpu: int) -> int | None:
        """The GPU itself, or the spare that takes its place. None if there is none."""
        while gpu in self.retired or self._has_vanished(gpu):
            self.retire(gpu, "is lost")
            if gpu not in self._stand_ins:
                if not self._spares:
                    return None
                self._replace(gpu, self._spares[0])
            gpu = self._stand_ins[gpu]
        return gpu

    def model(self, gpu: int) -> str:
        """Empty if NVML cannot tell."""
        try:
            return os.fsdecode(pynvml.nvmlDeviceGetName(self._handle(gpu)))
        except pynvml.NVMLError:
            return ""

    def free_bytes(self, gpu: int) -> int | None:
        try:
            return int(pynvml.nvmlDeviceGetMemoryInfo(self._handle(gpu)).free)
        except pynvml.NVMLError:
            return None

    def answer(self, question: str) -> bytes:
        """For a trainer, which knows a spare by the name of the GPU that it replaced."""
        uuids = self._machine.gpus
        return monitoring.answer([uuids[self.stand_in(gpu)] for gpu in range(len(uuids))], question)

    def retired_uuids(self) -> list[str]:
        return [self._machine.gpus[gpu] for gpu in list(self.retired)]

    def healthy(self) -> list[int]:
        """Those that the job may use, with the spares last."""
        good = [
            gpu for gpu in self._machine.visible if gpu not in self.retired and not self._has_vanished(gpu)
        ]
        return sorted(good, key=lambda gpu: gpu in self._spares)

    def note_move(self, old: int, new: int) -> None:
        """A spare that is taken is one no longer. The GPU that was left becomes one, if it is healthy."""
        if new == old and new in self._spares:
            self._spares.remove(new)
        elif new in self._spares:
            self._replace(old, new)
            if old in self.healthy():
                self._spares.append(old)

    def _take_back(self, gpu: int) -> None:
        """NVML reaches it again. It is used only by a rank that moves to it."""
        if self.retired.get(gpu) == "is lost" and gpu not in self._stand_ins:
            del self.retired[gpu]

    def _replace(self, gpu: int, spare: int) -> None:
        self._spares.remove(spare)
        self._stand_ins.pop(spare, None)
        self._stand_ins[gpu] = spare

    def _handle(self, gpu: int) -> object:
        return pynvml.nvmlDeviceGetHandleByUUID(self._machine.gpus[gpu])

    def _has_vanished(self, gpu: int) -> bool:
        try:
            pynvml.nvmlDeviceGetMemoryInfo(self._handle(gpu))
        except pynvml.NVMLError as error:
            return error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NOT_FOUND)
        return False

    def _report(self, gpu: int, kind: str, detail: str, xid: int | None = None) -> None:
        def report() -> None:
            if xid is not None:
                self._xids[gpu] = xid
            if kind == "lost":
                self.retire(gpu, "is lost")
            self._alarm.sound(
                gpu, self._xids.get(gpu) if kind == "lost" else xid, detail, gpu in self.retired
            )
            self._on_trouble(gpu, kind, detail)

        if not self._closed.is_set():
            self._loop.call_soon_threadsafe(report)

    def _warn(self, gpu: int, detail: str) -> None:
        if not self._closed.is_set():
            self._loop.call_soon_threadsafe(self._on_warning, gpu, detail)

    def _count_corrected(self, gpu: int) -> None:
        with contextlib.suppress(pynvml.NVMLError):  # not every GPU has ECC
            count = pynvml.nvmlDeviceGetTotalEccErrors(
                self._handle(gpu), pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_VOLATILE_ECC
            )
            before, self._corrected[gpu] = self._corrected.get(gpu, count), count
            if count > before:
                self._warn(gpu, f"its count of corrected ECC errors rose from {before} to {count}")

    def _subscribe(self) -> object:
        events = pynvml.nvmlEventSetCreate()
        wanted = pynvml.nvmlEventTypeXidCriticalError | pynvml.nvmlEventTypeDoubleBitEccError
        for uuid in self._machine.gpus:
            with contextlib.suppress(pynvml.NVMLError):  # not every GPU or container has events
                handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
                pynvml.nvmlDeviceRegisterEvents(
                    handle, wanted & pynvml.nvmlDeviceGetSupportedEventTypes(handle), events
                )
        return events

    def _watch(self) -> None:
        events = None
        vanished: set[int] = set()
        with contextlib.suppress(pynvml.NVMLError):
            events = self._subscribe()
        while not self._closed.is_set():
            for gpu in self._machine.visible:
                if self._has_vanished(gpu) != (gpu in vanished):
                    vanished ^= {gpu}
                    if gpu in vanished:
                        self._report(gpu, "lost", "NVML can no longer reach it")
                    elif not self._closed.is_set():
                        self._loop.call_soon_threadsafe(self._take_back, gpu)
                self._count_corrected(gpu)
            try:
                self._judge(pynvml.nvmlEventSetWait_v2(events, _WAIT_MILLISECONDS))
            except pynvml.NVMLError as error:
                if error.value != pynvml.NVML_ERROR_TIMEOUT:
                    self._closed.wait(_WAIT_MILLISECONDS / 1000)

    def _judge(self, event: "pynvml.c_nvmlEventData_t") -> None:
        xid = event.eventData if event.eventType == pynvml.nvmlEventTypeXidCriticalError else None
        gpu = self._machine.gpus.index(pynvml.nvmlDeviceGetUUID(event.device))
        if xid in _WARNING_XIDS:
            self._warn(gpu, f"Xid {xid}")
        elif xid not in _PROGRAM_XIDS:
            kind = "lost" if xid == _FELL_OFF_THE_BUS else "sticky"
            self._report(gpu, kind, "an uncorrectable ECC error" if xid is None else f"Xid {xid}", xid)
