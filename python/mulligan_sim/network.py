"""TCP links between machines, open only to those who hold the token of a unique id."""

import asyncio
import contextlib
import hashlib
import hmac
import os
import socket
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

from mulligan_sim.protocol import UniqueId

_PROOF_BYTES = 32
_MOST_STRANGERS = 256
_REDIAL_SECONDS = 0.2
_TCP_RTO_MAX_MS = 44
_running: set[asyncio.Future[object]] = set()  # the loop holds tasks only weakly


class Link(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def send(self, data: bytes) -> None:
        """Never waits."""
        if not self.writer.is_closing():
            self.writer.write(data)


def run_in_background(work: Awaitable[object]) -> None:
    task = asyncio.ensure_future(work)
    _running.add(task)
    task.add_done_callback(_running.discard)


def _patience() -> float:
    return float(os.environ.get("MULLIGAN_SIM_NETWORK_TIMEOUT", "10"))


def is_silence(error: BaseException) -> bool:
    """As opposed to an end that the other machine announced."""
    return isinstance(error, OSError) and not isinstance(error, ConnectionError)


def _proof(token: bytes, role: bytes) -> bytes:
    """Each side has its own, so whoever answers at a wrong address cannot pass for the maker."""
    return hmac.digest(token, role, hashlib.sha256)


def _watch(link: Link) -> None:
    """The kernel times the silence, so a fabric that is busy or starved is not taken for a cut link."""
    connection = link.writer.get_extra_info("socket")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, max(1, int(_patience() * 1000)))
    with contextlib.suppress(OSError):  # before Linux 6.15, a mended link is found only after a back-off
        connection.setsockopt(socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, 1000)


def listen(
    address: str, tokens: Callable[[], Iterable[bytes]], attend: Callable[[Link, bytes], Awaitable[None]]
) -> int:
    """Returns the port. `attend` is given each link that proves one of the `tokens`, and that token."""
    strangers: dict[Link, None] = {}

    async def identify(link: Link) -> bytes | None:
        strangers[link] = None
        if len(strangers) > _MOST_STRANGERS:
            oldest = next(iter(strangers))
            del strangers[oldest]
            oldest.writer.close()
        try:
            proof = await asyncio.wait_for(link.reader.readexactly(_PROOF_BYTES), _patience())
        finally:
            strangers.pop(link, None)
        return next((each for each in tokens() if hmac.compare_digest(proof, _proof(each, b"guest"))), None)

    async def admit(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer)
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.TimeoutError):
            if token := await identify(link):
                _watch(link)
                link.send(_proof(token, b"maker"))
                await attend(link, token)

    async def serve() -> None:
        await (await asyncio.start_server(admit, sock=listener)).serve_forever()

    listener = socket.create_server((address, 0))
    run_in_background(serve())
    return int(listener.getsockname()[1])


async def _introduce(address: str, identity: UniqueId) -> Link | None:
    link = Link(*await asyncio.open_connection(address, identity.port))
    with contextlib.ExitStack() as stack:
        stack.callback(link.writer.close)
        _watch(link)
        link.send(_proof(identity.token, b"guest"))
        proof = await link.reader.readexactly(_PROOF_BYTES)
        if not hmac.compare_digest(proof, _proof(identity.token, b"maker")):
            return None
        stack.pop_all()
    return link


async def _dial_one(address: str, identity: UniqueId) -> Link | None:
    while True:
        try:
            return await _introduce(address, identity)
        except (OSError, EOFError) as error:
            if not is_silence(error):
                return None
        await asyncio.sleep(_REDIAL_SECONDS)


async def dial(identity: UniqueId) -> Link:
    """Tries all the maker's addresses at once. Raises TimeoutError, or ConnectionError if all refuse."""
    attempts = [asyncio.ensure_future(_dial_one(address, identity)) for address in identity.addresses]
    link = None
    try:
        for attempt in asyncio.as_completed(attempts, timeout=_patience()):
            if link := await attempt:
                return link
    except asyncio.TimeoutError:
        raise TimeoutError from None
    finally:
        for each in attempts:
            if not each.cancel() and (other := each.result()) and other is not link:
                other.writer.close()
    raise ConnectionRefusedError
