"""Moves a link's frames over one gRPC stream, for as long as that lasts."""

import asyncio
import contextlib
from collections.abc import Awaitable
from typing import Any, Protocol

import grpc

from mulligan.network.session import FRAME_BYTES, Link

SERVICE, METHOD, RELAY, TRUNK = "mulligan.v1.Links", "Carry", "Relay", "MuxConnection"
BEAT, BEAT_SECONDS, SILENCE_SECONDS = b"", 1.0, 3.0
"""Relays and trunks show that they live, since a kernel goes on answering for a process that hangs."""
LINGER_SECONDS = 2.0
"""How long a closed link's last frames have to get out."""
BROKEN = grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError
OPTIONS = [
    # Links check the size themselves, since gRPC does not tell a server why it has ended a stream.
    ("grpc.max_receive_message_length", 2 * FRAME_BYTES),
    ("grpc.enable_channelz", 0),
    # To size its window, gRPC would answer a lone message with a ping, and so double its cost on both sides.
    # The window is fixed instead, wide enough for 100 Gbit/s at a round trip of a millisecond.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 16 << 20),
    ("grpc.http2.max_frame_size", 1 << 20),
]


class Call(Protocol):
    async def read(self) -> Any: ...
    async def write(self, data: bytes, /) -> None: ...


class Stream:
    def __init__(self, link: Link, call: Call) -> None:
        self._link, self._call = link, call
        self._loop = asyncio.get_running_loop()
        self._idle: asyncio.Future[None] | None = None
        self._dropped: asyncio.Future[None] = self._loop.create_future()

    def wake(self) -> None:
        idle, self._idle = self._idle, None
        if idle is not None and not idle.done():
            idle.set_result(None)

    def drop(self) -> None:
        if not self._dropped.done():
            self._dropped.set_result(None)

    def linger(self) -> None:
        self._loop.call_later(LINGER_SECONDS, self.drop)

    async def run(self, first: bytes | None = None) -> None:
        try:
            await race(self._read(), self._write(first), self._dropped)
        finally:
            self._link.detach(self)

    async def _read(self) -> None:
        with contextlib.suppress(*BROKEN):
            while isinstance(data := await self._call.read(), bytes):
                self._link.receive(self, data)

    async def _write(self, first: bytes | None) -> None:
        with contextlib.suppress(*BROKEN):
            if first is not None:
                await self._call.write(first)
            while not self._dropped.done():
                if (frame := self._link.take_frame()) is not None:
                    await self._call.write(frame)
                elif self._link.is_finished:
                    return
                else:
                    self._idle = self._loop.create_future()
                    await self._idle


async def race(*works: Awaitable[None]) -> None:
    """Runs them until the first ends."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
