"""What saving and restoring share: the thread that runs CRIU, the operation in progress, the inputs."""

import asyncio
import contextlib
import fcntl
import os
import stat
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import TypeVar

from mulligan import criu
from mulligan.checkpoints.manifest import Input
from mulligan.errors import Unavailable

Order = TypeVar("Order")
Result = TypeVar("Result")
# A trial dump takes a second, which a job that has no use for CRIU yet should not pay as it starts.
_TRIAL_DELAY_SECONDS = 60.0


class CriuThread:
    """Runs CRIU and other blocking calls on one thread, off the event loop."""

    def __init__(self, on_unavailable: Callable[[Unavailable], None], needed: bool) -> None:
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._on_unavailable, self._needed = on_unavailable, asyncio.Event()
        if needed:
            self._needed.set()
        self._found = asyncio.create_task(self._find())

    def close(self) -> None:
        self._found.cancel()

    async def tool(self) -> criu.Criu:
        self._needed.set()
        found = await asyncio.shield(self._found)
        if isinstance(found, Unavailable):
            raise Unavailable(str(found))
        return found

    async def _find(self) -> "criu.Criu | Unavailable":
        try:
            criu.candidates()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._needed.wait(), _TRIAL_DELAY_SECONDS)
            return await self.call(criu.find)
        except Unavailable as error:
            self._on_unavailable(error)
            return error

    async def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))

    @contextlib.asynccontextmanager
    async def enter(self, manager: AbstractContextManager[Result]) -> AsyncIterator[Result]:
        entered = await self.call(manager.__enter__)
        try:
            yield entered
        except BaseException as error:
            await self.call(manager.__exit__, type(error), error, error.__traceback__)
            raise
        await self.call(manager.__exit__, None, None, None)


class Operation:
    """A checkpoint or a restore in progress: what it holds between its orders, which run one at a time."""

    def __init__(self) -> None:
        self.whole = contextlib.AsyncExitStack()
        self.standstill = contextlib.AsyncExitStack()
        """What keeps the processes from running."""
        self._lock = asyncio.Lock()

    async def take(self, obey: Callable[[Order], Awaitable[Result]], order: Order) -> Result:
        async with self._lock:
            return await obey(order)

    async def close(self) -> None:
        try:
            await self.standstill.aclose()
        finally:
            await self.whole.aclose()


def exit_pipe_name(index: int) -> str:
    return f"lifeline-{index}"


def _input_files(streams: Mapping[str, int]) -> Iterator[tuple[str, int, str]]:
    for name, descriptor in streams.items():
        only_read = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_PATH) == os.O_RDONLY
        if only_read and stat.S_ISREG(os.fstat(descriptor).st_mode):
            yield name, descriptor, os.readlink(f"/proc/self/fd/{descriptor}")


def note_inputs(streams: Mapping[str, int]) -> dict[str, Input]:
    """How far the job has read each inherited file, as in `< data`. Its processes must be stopped."""
    return {name: Input(path, os.lseek(file, 0, os.SEEK_CUR)) for name, file, path in _input_files(streams)}


def rewind_inputs(streams: Mapping[str, int], noted: Mapping[str, Input]) -> list[str]:
    """Returns a warning for each input that the job had begun to read, and that it no longer has."""
    left = dict(noted)
    for name, descriptor, path in _input_files(streams):
        if name in left and left[name].path == path:
            os.lseek(descriptor, left.pop(name).offset, os.SEEK_SET)
    return [
        f"the job had read {old.offset} bytes of {old.path} as descriptor {name}, and has it no more"
        for name, old in left.items()
        if old.offset
    ]
