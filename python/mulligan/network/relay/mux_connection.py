"""The end of a trunk that dials."""

import asyncio
import contextlib

from mulligan.network import streams
from mulligan.network.credentials import Credentials
from mulligan.network.relay.mux import MuxEnd, MuxStream
from mulligan.network.routes import Route, Unreachable


class MuxConnection:
    """One stream to a server, which takes each lane for a dialer's stream. It is never dialled again."""

    def __init__(
        self, credentials: Credentials, address: str, patience: float | None = None, pace: float = 0.0
    ) -> None:
        """It ends after `patience` seconds of silence, and gathers frames for `pace` after each batch."""
        route = Route(credentials, address)
        self._end = MuxEnd(None, patience or streams.SILENCE_SECONDS, pace)
        self._task = asyncio.create_task(self._dial(route))

    @property
    def is_over(self) -> bool:
        return self._end.is_over

    async def connect(self) -> bool:
        """Returns whether the server has answered. Lanes need not wait for this."""
        await self._end.is_settled.wait()
        return not self.is_over

    def open(self, host: str) -> MuxStream:
        """For a dialer on that host. The lane's first frame is its greeting."""
        return self._end.open(host)

    async def drain(self) -> None:
        """Waits while the trunk is behind."""
        await self._end.has_room.wait()

    def close(self) -> None:
        """At once. Its lanes hear of it."""
        self._task.cancel()
        self._end.end()

    async def _dial(self, route: Route) -> None:
        try:
            with contextlib.suppress(Unreachable):
                async with route.call(streams.TRUNK) as (call, _):
                    await self._end.run(call)
        finally:
            self._end.end()
