"""Any node takes the operator's requests, and passes them on to the coordinator."""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import Any

from mulligan.errors import MulliganError
from mulligan.job.faults import Fault
from mulligan.network.links import Link, LinkClosed
from mulligan.protocol.cluster_messages import Call, Result

_PATIENCE_SECONDS = 8.0
_POLL_SECONDS = 0.05
_STARTING: Mapping[str, Any] = {"state": "starting", "recoveries": 0, "ranks": []}


class RpcForwarder:
    def __init__(self, link: Callable[[], Link | None]) -> None:
        self._link = link

    async def status(self) -> Mapping[str, Any]:
        return await self._look("status") if self._link() else _STARTING

    async def read_log(self, rank: int, whole: bool) -> Mapping[str, Any]:
        return await self._look("read_log", rank=rank, whole=whole)

    async def inject(self, fault: Fault) -> None:
        await self.call("inject", fault=str(fault))

    async def checkpoint(self, suspend: bool) -> Mapping[str, Any]:
        return await self.call("checkpoint", suspend=suspend)

    async def migrate(self, rank: int, gpu: int | None) -> Mapping[str, Any]:
        return await self.call("migrate", rank=rank, gpu=gpu)

    async def migrate_node(self, name: str, rank: int | None) -> Mapping[str, Any]:
        return await self.call("migrate_node", name=name, rank=rank)

    async def call(self, method: str, **arguments: object) -> Mapping[str, Any]:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not ((link := self._link()) and link.is_connected):
            if time.monotonic() > deadline:
                raise MulliganError("this node cannot reach the coordinator")
            await asyncio.sleep(_POLL_SECONDS)
        try:
            result = await link.ask(Call(method, arguments))
        except LinkClosed:
            raise LinkClosed("the coordinator ended before it had answered; see `mulligan events`") from None
        assert isinstance(result, Result)
        return result.fields

    async def _look(self, method: str, **arguments: object) -> Mapping[str, Any]:
        """It changes nothing, so it may be asked of the next coordinator too."""
        try:
            return await self.call(method, **arguments)
        except LinkClosed:
            return await self.call(method, **arguments)
