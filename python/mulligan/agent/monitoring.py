"""Answers the NVML stand-in's questions, since the real library must stay out of the trainer."""

import ctypes

import pynvml

# A question is a function of a device, some numbers and one result, which may also carry a version in.
_LARGEST_RESULT = 4096


def _find_bus(uuids: list[str], bus: str) -> int:
    try:
        return uuids.index(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByPciBusId(bus)))
    except (pynvml.NVMLError, ValueError):
        return 0


def answer(uuids: list[str], question: str) -> bytes:
    """`question` is the function, the GPU's place in `uuids` or a bus id, the result in hex, and numbers.

    The answer is NVML's status in one byte, and then the result.
    """
    name, gpu, given, *numbers = question.split()
    data = bytes.fromhex(given)
    result = ctypes.create_string_buffer(data, _LARGEST_RESULT)
    try:
        if name == "nvmlDeviceGetHandleByPciBusId_v2":
            # PyTorch asserts that this works, even if the job has since moved to another GPU or machine.
            return b"\0" + _find_bus(uuids, gpu).to_bytes(len(data), "little")
        function = pynvml._nvmlGetFunctionPointer(name)
        if name.startswith("nvmlSystem"):
            status = function(result, len(data))
        else:
            # Only a text is followed by its length. The others ignore the extra argument.
            device = pynvml.nvmlDeviceGetHandleByUUID(uuids[int(gpu)])
            status = function(device, *map(int, numbers), result, len(data))
    except pynvml.NVMLError as error:
        status = error.value
    if status == pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
        status = pynvml.NVML_ERROR_NOT_SUPPORTED
    return bytes([min(status, 255)]) + result.raw[: len(data)]
