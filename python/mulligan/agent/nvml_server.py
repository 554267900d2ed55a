"""Serves the trainers' NVML queries, since the real library must stay out of the trainer."""

import asyncio
import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future

import pynvml

_FIND_BUS = "nvmlDeviceGetHandleByPciBusId_v2"
# A question is a function of a device, some numbers and one result, which may also carry a version in.
# With any other function, or too many numbers, NVML would take one of them for a pointer.
NUMBERS_TAKEN = {
    _FIND_BUS: 0,
    "nvmlSystemGetDriverVersion": 0,
    "nvmlSystemGetCudaDriverVersion_v2": 0,
    "nvmlDeviceGetName": 0,
    "nvmlDeviceGetMemoryInfo": 0,
    "nvmlDeviceGetMemoryInfo_v2": 0,
    "nvmlDeviceGetUtilizationRates": 0,
    "nvmlDeviceGetPowerUsage": 0,
    "nvmlDeviceGetEnforcedPowerLimit": 0,
    "nvmlDeviceGetPowerManagementLimit": 0,
    "nvmlDeviceGetTotalEnergyConsumption": 0,
    "nvmlDeviceGetFanSpeed": 0,
    "nvmlDeviceGetPerformanceState": 0,
    "nvmlDeviceGetCurrentClocksEventReasons": 0,
    "nvmlDeviceGetPciInfo_v3": 0,
    "nvmlDeviceGetMinorNumber": 0,
    "nvmlDeviceGetNumGpuCores": 0,
    "nvmlDeviceGetArchitecture": 0,
    "nvmlDeviceGetTemperatureV": 0,
    "nvmlDeviceGetTemperature": 1,
    "nvmlDeviceGetClockInfo": 1,
    "nvmlDeviceGetMaxClockInfo": 1,
    "nvmlDeviceGetPcieThroughput": 1,
    "nvmlDeviceGetNvLinkState": 1,
    "nvmlDeviceGetNvLinkRemoteDeviceType": 1,
    "nvmlDeviceGetNvLinkRemotePciInfo_v2": 1,
    "nvmlDeviceGetTotalEccErrors": 2,
}
_LARGEST_RESULT = 256
_RESULT_ROOM = 4096  # NVML fills in a whole struct, however little of it was asked for
_MALFORMED = bytes([pynvml.NVML_ERROR_INVALID_ARGUMENT])


def _find_bus(uuids: list[str], bus: str) -> int:
    try:
        return uuids.index(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByPciBusId(bus)))
    except (pynvml.NVMLError, ValueError):
        return 0


def answer(uuids: list[str], question: str) -> bytes:
    """`question` is the function, the GPU's place in `uuids` or a bus id, the result in hex, and numbers.

    The answer is NVML's status in one byte, and then the result. A malformed question gets only a status.
    """
    try:
        name, gpu, given, *words = question.split()
        data, numbers = bytes.fromhex(given), list(map(int, words))
    except ValueError:
        return _MALFORMED
    is_in_range = len(data) <= _LARGEST_RESULT and all(0 <= number < 2**32 for number in numbers)
    if NUMBERS_TAKEN.get(name) != len(numbers) or not is_in_range:
        return _MALFORMED
    if name == _FIND_BUS:
        # PyTorch asserts that a bus is found, even if the job has since moved to another GPU or machine.
        return b"\0" + _find_bus(uuids, gpu).to_bytes(4, "little")
    uuid = {str(place): uuid for place, uuid in enumerate(uuids)}.get(gpu)
    if uuid is None and not name.startswith("nvmlSystem"):
        return _MALFORMED
    return _ask(name, uuid, numbers, data)


async def in_background(ask: Callable[[str], bytes], question: str) -> bytes:
    """Uses a daemon thread of its own, because NVML may never return."""
    answer = Future[bytes]()
    answer.set_running_or_notify_cancel()
    threading.Thread(target=lambda: answer.set_result(ask(question)), name="nvml", daemon=True).start()
    return await asyncio.wrap_future(answer)


def _ask(name: str, uuid: str | None, numbers: list[int], data: bytes) -> bytes:
    result = ctypes.create_string_buffer(data, _RESULT_ROOM)
    try:
        function = pynvml._nvmlGetFunctionPointer(name)
        if name.startswith("nvmlSystem"):
            status = function(result, len(data))
        else:
            # Only a text is followed by its length. The others ignore the extra argument.
            status = function(pynvml.nvmlDeviceGetHandleByUUID(uuid), *numbers, result, len(data))
    except pynvml.NVMLError as error:
        status = error.value
    if status == pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
        status = pynvml.NVML_ERROR_NOT_SUPPORTED
    return bytes([min(status, 255)]) + result.raw[: len(data)]
