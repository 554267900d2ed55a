"""Stops every proxy, so that only the trainers write to what they share."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Collection

from mulligan.agent.trainer import LocalTrainer


class Pauses:
    def __init__(self) -> None:
        self._deferred: list[Callable[[], object]] | None = None

    @property
    def is_active(self) -> bool:
        return self._deferred is not None

    @contextlib.asynccontextmanager
    async def pause(self, trainers: Collection[LocalTrainer]) -> AsyncIterator[None]:
        proxies = [trainer.proxy for trainer in trainers if trainer.proxy]
        deferred = self._deferred = []
        try:
            await asyncio.gather(*(proxy.pause() for proxy in proxies))
            yield
        finally:
            self._deferred = None
            for call in deferred:
                call()
            for proxy in proxies:
                proxy.unpause()

    def outside(self, call: Callable[[], object]) -> None:
        """Now, or as the pause ends. Even a fault can wait, because a stopped proxy delivers nothing."""
        if self._deferred is None:
            call()
        else:
            self._deferred.append(call)
