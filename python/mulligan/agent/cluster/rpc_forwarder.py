"""Any node takes the operator's calls, and makes them again to the service on the coordinator's port."""

import asyncio
import time
from collections.abc import Callable

import grpc
from google.protobuf.message import Message

from mulligan.errors import MulliganError
from mulligan.network import streams
from mulligan.network.credentials import Credentials
from mulligan.network.link import Link
from mulligan.protocol.connection_map import split_address
from mulligan.rpc import coordinator_pb2 as pb

_CONNECT_SECONDS = 8.0
_POLL_SECONDS = 0.05
_READ_ATTEMPTS = 20  # the link may notice the coordinator's end later than the call does
_CONNECTION_LOST = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED


class RpcForwarder:
    def __init__(self, credentials: Credentials, coordinator: str, link: Callable[[], Link | None]) -> None:
        self._credentials, self._port, self._link = credentials, split_address(coordinator)[1], link
        self._channel: grpc.aio.Channel | None = None

    async def forward(self, path: str, request: Message) -> list[bytes]:
        if isinstance(request, pb.StatusRequest) and not self._link():
            return [pb.StatusResponse(state="starting").SerializeToString()]
        # What changes nothing may be asked of the next coordinator too.
        for _ in range(_READ_ATTEMPTS if isinstance(request, pb.StatusRequest | pb.ReadLogRequest) else 1):
            ip = (await self.connected_link()).remote_host
            self._channel = self._channel or streams.open_channel(self._credentials, ip, self._port)
            method: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = self._channel.unary_stream(path)
            try:
                return [data async for data in method(request.SerializeToString())]
            except grpc.aio.AioRpcError as error:
                if error.code() not in _CONNECTION_LOST:
                    raise
                self._channel = None  # it would wait ever longer before it connects again
            await asyncio.sleep(_POLL_SECONDS)
        raise MulliganError("the coordinator ended before it had answered; see `mulligan events`")

    async def connected_link(self) -> Link:
        """Waits for a coordinator that is being started again."""
        deadline = time.monotonic() + _CONNECT_SECONDS
        while not ((link := self._link()) and link.is_connected):
            if time.monotonic() > deadline:
                raise MulliganError("this node cannot reach the coordinator")
            await asyncio.sleep(_POLL_SECONDS)
        return link
