"""This agent's links to other agents."""

import asyncio
from collections.abc import Callable

from mulligan.errors import MulliganError
from mulligan.network import streams
from mulligan.network.credentials import Credentials
from mulligan.network.dialer import Dialer
from mulligan.network.link import Link
from mulligan.network.server import Server
from mulligan.protocol.cluster_messages import Address, Opened, Summary
from mulligan.protocol.connection_map import listening_host


class _ParentLink:
    """Keeps what is sent before there is a session."""

    def __init__(self) -> None:
        self.link: Link | None = None
        self.unsent: list[object] = []
        self.dialer: Dialer


class Peers:
    def __init__(self, credentials: Credentials, coordinator_host: str) -> None:
        self._credentials, self._coordinator_host = credentials, coordinator_host
        self.on_summary: Callable[[Link, Summary], None] = lambda link, summary: None
        self.on_opened: Callable[[Opened], None] = lambda opened: None
        self.on_link: Callable[[Link], None] = lambda link: None
        """For one that another agent has dialled."""
        self._server = Server(credentials, self._accept)
        self._parent: tuple[Address, _ParentLink] | None = None

    async def start(self, coordinator: str) -> int:
        """Returns the port. Any agent may be made a relay."""
        self._server.relay_to(coordinator)
        return await self._server.start(listening_host(coordinator), 0)

    async def stop(self) -> None:
        self._hang_up()
        await self._server.stop()

    def connect(self, parent: Address) -> _ParentLink:
        """The link to any other parent is closed."""
        if self._parent and self._parent[0] == parent:
            return self._parent[1]
        self._hang_up()
        upward = _ParentLink()

        def on_link(link: Link) -> None:
            upward.link, link.on_message = link, lambda message: self._on_message(link, message)
            link.send(*upward.unsent)
            upward.unsent.clear()

        upward.dialer = Dialer(self._credentials, self.text(parent), on_link)
        self._parent = parent, upward
        return upward

    def send(self, parent: Address, message: object) -> None:
        upward = self.connect(parent)
        if upward.link and upward.link.close_reason is None:
            upward.link.send(message)
        else:
            upward.unsent = [message]  # only the latest round matters

    async def dial(self, address: Address, background: bool, seconds: float) -> tuple[Dialer, Link]:
        """A link of the caller's own."""
        linked: asyncio.Queue[Link] = asyncio.Queue()
        dialer = Dialer(self._credentials, self.text(address), linked.put_nowait, background)
        try:
            return dialer, await asyncio.wait_for(linked.get(), seconds)
        except BaseException as error:
            dialer.close()
            if isinstance(error, asyncio.TimeoutError):
                raise MulliganError(dialer.problem) from None
            raise

    def text(self, address: Address) -> str:
        return streams.join(address.host or self._coordinator_host, address.port)

    def _hang_up(self) -> None:
        if self._parent:
            self._parent[1].dialer.close()
            self._parent = None

    def _accept(self, link: Link) -> None:
        link.on_message = lambda message: self._on_message(link, message)
        self.on_link(link)

    def _on_message(self, link: Link, message: object) -> None:
        if isinstance(message, Summary):
            self.on_summary(link, message)
        elif isinstance(message, Opened):
            self.on_opened(message)
