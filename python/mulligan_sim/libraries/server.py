"""Serves one client's library calls, in a process that ends with the client."""

import functools
import importlib
import json
import socket
import struct
from types import SimpleNamespace
from typing import Any

from mulligan_sim import sockets
from mulligan_sim.libraries import calls, client
from mulligan_sim.libraries.client import Reason, Rejected

_GREETING = struct.Struct("<cQ")
_CALL = struct.Struct("<IIQ")
# For each library, its modules, and its statuses in the order of `Reason`.
_LIBRARIES = {
    "cudnn": (
        "cudnn cudnn_backend cudnn_ctc cudnn_norm cudnn_rnn cudnn_sampler",
        "CUDNN_STATUS_: BAD_PARAM NOT_SUPPORTED NOT_INITIALIZED EXECUTION_FAILED",
    ),
    "cufft": ("cufft", "CUFFT_: INVALID_VALUE NOT_SUPPORTED INVALID_PLAN EXEC_FAILED"),
    "cusolver": (
        "cusolver",
        "CUSOLVER_STATUS_: INVALID_VALUE NOT_SUPPORTED NOT_INITIALIZED EXECUTION_FAILED",
    ),
    "cusparse": (
        "cusparse",
        "CUSPARSE_STATUS_: INVALID_VALUE NOT_SUPPORTED NOT_INITIALIZED EXECUTION_FAILED",
    ),
    "cublas": ("cublas", "CUBLAS_STATUS_: INVALID_VALUE NOT_SUPPORTED NOT_INITIALIZED EXECUTION_FAILED"),
}
_last_complaint = ""


@calls.implements(r"(cudnn|cusparse)GetError(String|Name)")
def _error_text(c: Any) -> int:
    return client.keep_text(c.status)


@calls.implements("cudnnGetLastErrorString")
def _last_error_text(c: Any) -> None:
    if c.max_size:
        client.write(c.message, _last_complaint.encode()[: c.max_size - 1] + b"\0")


class _Function:
    def __init__(self, signature: bytes) -> None:
        self.name, self._result, *parameters = signature.decode().split()
        self._parameters = [parameter.split(":") for parameter in parameters]
        self._words = struct.Struct(
            "<" + "".join("d" if kind in ("float", "double") else "q" for _, kind in self._parameters)
        )
        modules, statuses = next(entry for name, entry in _LIBRARIES.items() if self.name.startswith(name))
        for module in modules.split():
            importlib.import_module(f"{__package__}.{module}")
        prefix, _, endings = statuses.partition(":")
        self._statuses = [prefix + ending for ending in endings.split()]
        matches = (function for pattern, function in calls.IMPLEMENTATIONS if pattern.fullmatch(self.name))
        self._implementation = next(matches, None)

    def __call__(self, words: bytes) -> int:
        if self._implementation is None:
            raise Rejected("it is not simulated", Reason.UNSUPPORTED)
        pairs = zip(self._parameters, self._words.unpack(words), strict=True)
        arguments = SimpleNamespace(**{name: calls.decode(kind, word) for (name, kind), word in pairs})
        result = self._implementation(arguments)
        return calls.VALUES[self._result][result] if isinstance(result, str) else result or 0

    def status(self, reason: Reason) -> int:
        if self._result == "char*":
            return client.keep_text("unknown")
        return calls.VALUES.get(self._result, {}).get(self._statuses[reason], 0)


def _learn_types(types: dict[str, Any]) -> None:
    calls.OPAQUE.update(types["opaque"])
    calls.VALUES.update(types["enumerations"], cudaDataType_t=types["enumerations"]["cudaDataType"])
    for kind, members in calls.VALUES.items():  # of two names for one value, the first counts
        calls.NAMES[kind] = {value: name for name, value in reversed(members.items())}


def serve(connection: socket.socket) -> None:
    global _last_complaint
    client.connection = connection
    _, size = _GREETING.unpack(sockets.receive(connection, _GREETING.size))
    _learn_types(json.loads(sockets.receive(connection, size)))
    function_of = functools.cache(_Function)
    while True:
        client.device, count, size = _CALL.unpack(sockets.receive(connection, _CALL.size))
        body = sockets.receive(connection, 8 * count + size)
        function = function_of(body[8 * count :])
        try:
            client.finish(function(body[: 8 * count]), "")
        except Rejected as rejection:
            _last_complaint = f"{function.name} is rejected: {rejection}"
            client.finish(function.status(rejection.reason), _last_complaint)
