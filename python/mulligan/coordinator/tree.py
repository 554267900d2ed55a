"""The job's processes, as checkpoints need them: the command that started them, and CRIU."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from mulligan import criu

Result = TypeVar("Result")


class Tree(Protocol):
    """The user's command and its descendants."""

    group: int
    streams: Mapping[str, int]
    """The descriptors that it inherited, by number."""
    root: int | None
    was_told_to_end: bool

    def disown(self) -> None:
        """Its coming death is not the job's end."""

    def kill(self, spared: Collection[int]) -> Callable[[], None]:
        """Returns a function that waits until their pids are free."""

    def adopt(self, child: int, root: int) -> None: ...


class Freezer:
    """Runs CRIU, and what else would hold up the event loop, on one thread."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self.found = asyncio.ensure_future(self.call(criu.find))

    async def criu(self) -> criu.Criu:
        """Raises criu.Unavailable."""
        return await asyncio.shield(self.found)

    @property
    def is_unavailable(self) -> bool:
        return self.found.done() and self.found.exception() is not None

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


def lifeline_name(index: int) -> str:
    return f"lifeline-{index}"
