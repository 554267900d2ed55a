"""The socket at which shims find the agent. A request is a list of strings, each ending in a NUL."""

import asyncio
import contextlib
import os
import socket
import struct
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from mulligan.agent.trainer import Attach
from mulligan.errors import MulliganError

_NAME = "agent.sock"
_LONGEST_REQUEST = 16 << 20


class Doorway:
    def __init__(
        self,
        folder: Path,
        attach: Callable[[Attach, Callable[[Sequence[int]], None]], Awaitable[None]],
        stop: Callable[[int, str], None],
        ask_nvml: Callable[[str], bytes],
    ) -> None:
        """`attach` is given a function that hands the shim its files."""
        self._path, self._attach, self._stop = folder / _NAME, attach, stop
        self._ask_nvml = ask_nvml
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setblocking(False)
        self._path.unlink(missing_ok=True)
        descriptor = os.open(folder, os.O_PATH)
        try:
            self._socket.bind(f"/proc/self/fd/{descriptor}/{_NAME}")
        except OSError as error:
            raise MulliganError(
                f"cannot make a Unix socket in {folder}: {error.strerror};"
                " choose a folder on a local disk with --job-dir"
            ) from None
        finally:
            os.close(descriptor)
        self._socket.listen(256)
        self._tasks = {asyncio.create_task(self._accept())}

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._path.unlink(missing_ok=True)

    async def _accept(self) -> None:
        with self._socket:
            while True:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._socket)
                task = asyncio.create_task(self._serve(connection))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    async def _serve(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        with connection, contextlib.suppress(ConnectionError):
            pid, _, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            request = b""
            while not request.endswith(b"\0\0"):
                data = await loop.sock_recv(connection, 1 << 16)
                if not data or len(request) > _LONGEST_REQUEST:
                    return
                request += data
            kind, *words = map(os.fsdecode, request[:-2].split(b"\0"))
            if kind == "stop" and words:
                self._stop(pid, words[0])
                await loop.sock_recv(connection, 1)
            elif kind == "nvml" and words:
                await loop.sock_sendall(connection, await asyncio.to_thread(self._ask_nvml, words[0]))
            elif kind == "attach" and words:
                arena, device, *gpus = map(int, words[0].split())
                environment = dict(variable.split("=", 1) for variable in words[1:] if "=" in variable[1:])
                await self._host(connection, Attach(pid, arena, device, gpus, environment))

    async def _host(self, connection: socket.socket, attach: Attach) -> None:
        def hand_over(files: Sequence[int]) -> None:
            with contextlib.suppress(ConnectionError):
                socket.send_fds(connection, [b"!"], files)

        try:
            await self._attach(attach, hand_over)
        except MulliganError as error:
            self._stop(attach.pid, str(error))
            await asyncio.get_running_loop().sock_recv(connection, 1)
