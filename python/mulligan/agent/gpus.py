"""Watches the GPUs through NVML, and knows which are spare and which are retired."""

import asyncio
import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable

import pynvml

from mulligan.machine import Machine

# A program's own errors, which its context reports anyway, and notices of errors that were corrected.
_HARMLESS_XIDS = {13, 31, 43, 45, 63, 68, 92, 109}
_FELL_OFF_THE_BUS = 79
_WAIT_MILLISECONDS = 500
_STRIKES, _STRIKE_WINDOW_SECONDS = 3, 3600.0


class Gpus:
    def __init__(self, machine: Machine, on_trouble: Callable[[int, str, str], None]) -> None:
        """`on_trouble` is given the GPU, the kind of fault and what NVML said."""
        self._machine, self._on_trouble = machine, on_trouble
        self._spares = list(machine.spares)
        self.retired: dict[int, str] = {}
        self._stand_ins: dict[int, int] = {}
        self._strikes: defaultdict[int, list[float]] = defaultdict(list)
        self._loop = asyncio.get_running_loop()
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="nvml", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def strike(self, gpu: int) -> None:
        """Counts a failure of the hardware's own."""
        now = time.monotonic()
        self._strikes[gpu] = [*(t for t in self._strikes[gpu] if now - t < _STRIKE_WINDOW_SECONDS), now]
        if len(self._strikes[gpu]) >= _STRIKES:
            self.retired.setdefault(gpu, f"failed {_STRIKES} times within an hour")

    def stand_in(self, gpu: int) -> int:
        """The spare that has already taken this GPU's place, or else the GPU."""
        while gpu in self._stand_ins:
            gpu = self._stand_ins[gpu]
        return gpu

    def usable(self, gpu: int) -> int | None:
        """The GPU itself, or the spare that takes its place. None if there is none."""
        while gpu in self.retired or self._has_vanished(gpu):
            self.retired.setdefault(gpu, "is lost")
            if gpu not in self._stand_ins:
                if not self._spares:
                    return None
                self._stand_ins[gpu] = self._spares.pop(0)
            gpu = self._stand_ins[gpu]
        return gpu

    def _has_vanished(self, gpu: int) -> bool:
        try:
            pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(self._machine.gpus[gpu]))
        except pynvml.NVMLError as error:
            return error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NOT_FOUND)
        return False

    def _report(self, gpu: int, kind: str, detail: str) -> None:
        if not self._closed.is_set():
            self._loop.call_soon_threadsafe(self._on_trouble, gpu, kind, detail)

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
        events, vanished = None, set()
        with contextlib.suppress(pynvml.NVMLError):
            events = self._subscribe()
        while not self._closed.is_set():
            try:
                self._judge(pynvml.nvmlEventSetWait_v2(events, _WAIT_MILLISECONDS))
            except pynvml.NVMLError as error:
                if error.value != pynvml.NVML_ERROR_TIMEOUT:
                    self._closed.wait(_WAIT_MILLISECONDS / 1000)
            for gpu in range(len(self._machine.gpus)):
                if gpu not in vanished and self._has_vanished(gpu):
                    vanished.add(gpu)
                    self._report(gpu, "lost", "NVML can no longer reach it")

    def _judge(self, event: "pynvml.c_nvmlEventData_t") -> None:
        is_xid = event.eventType == pynvml.nvmlEventTypeXidCriticalError
        if is_xid and event.eventData in _HARMLESS_XIDS:
            return
        gpu = self._machine.gpus.index(pynvml.nvmlDeviceGetUUID(event.device))
        kind = "lost" if is_xid and event.eventData == _FELL_OFF_THE_BUS else "sticky"
        self._report(gpu, kind, f"Xid {event.eventData}" if is_xid else "an uncorrectable ECC error")
