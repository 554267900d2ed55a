"""The fabric's process: takes the requests of this machine's ranks to the fabric that they are meant for."""

import asyncio
import contextlib
import functools
import os
import socket
import weakref

from mulligan_sim import network, protocol, relay, sockets
from mulligan_sim.collectives import Part
from mulligan_sim.fabric import Client, Fabric
from mulligan_sim.memory import Memory
from mulligan_sim.protocol import ID, REQUEST, UniqueId


class _Local(Client):
    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self.connection = connection
        self.memory: Memory | None = None
        self.relay: relay.Relay | None = None

    def tell(self, verb: int, *values: int) -> None:
        with contextlib.suppress(OSError):  # the loop is about to report its end
            self.connection.sendall(protocol.reply(verb, *values))

    def finish(self, part: Part, written: int) -> None:
        self.tell(protocol.DONE, part.ticket)


class _Switch:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._machine: bytes = listener.getsockname()[1:].removesuffix(b"-fabric")
        self._fabric = Fabric()
        self._ports: dict[str, int] = {}  # by the address that they are bound to
        self._memories: weakref.WeakValueDictionary[int, Memory] = weakref.WeakValueDictionary()

    async def run(self) -> None:
        self._listener.setblocking(False)
        asyncio.get_running_loop().add_reader(self._listener, self._accept)
        await asyncio.Event().wait()

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError):
            connection = sockets.accept(self._listener)
            asyncio.get_running_loop().add_reader(connection.fileno(), self._attend, _Local(connection))

    def _attend(self, client: _Local) -> None:
        try:
            verb, *values = REQUEST.unpack(sockets.receive(client.connection, REQUEST.size))
            if verb == protocol.MAKE_ID:
                identity = self._receive_id(client)
                self._fabric.register(client, identity.token)
                client.tell(protocol.READY, self._port_for(identity))
                return
            if verb == protocol.JOIN or (verb == protocol.SPLIT and values[3] != protocol.NO_COLOR):
                self._introduce(client)
        except (EOFError, ConnectionError):
            self._remove(client, None)
            return
        if client.relay:
            client.relay.forward(verb, values)
        if verb in (protocol.LEAVE, protocol.ABORT):
            self._remove(client, verb)
        elif client.relay:
            return
        elif verb == protocol.POST:
            self._fabric.post(client, Part._make((client.memory, *values[:9], client.order)))
        else:
            self._fabric.arrange(client, verb, values)

    def _port_for(self, identity: UniqueId) -> int:
        if os.environ.get("MULLIGAN_SIM_NETWORK") != "1":
            return 0
        address = "127.0.0.1" if identity.addresses in ([], ["127.0.0.1"]) else ""
        if address not in self._ports:
            attend = functools.partial(relay.attend_guest, self._fabric)
            self._ports[address] = network.listen(address, self._fabric.tokens, attend)
        return self._ports[address]

    @staticmethod
    def _receive_id(client: _Local) -> UniqueId:
        return UniqueId.unpack(sockets.receive(client.connection, ID.size))

    def _introduce(self, client: _Local) -> None:
        identity = self._receive_id(client)
        client.token = identity.token
        client.memory = self._map(sockets.receive_file(client.connection))
        if identity.machine != self._machine:
            client.relay = relay.Relay(client, client.memory, identity)

    def _map(self, file: int) -> Memory:
        """A process's communicators share one mapping, which takes 4.25 TiB of address space."""
        identity = os.fstat(file).st_ino
        memory = self._memories.get(identity)
        if memory is None:
            memory = self._memories[identity] = Memory(file)
        else:
            os.close(file)
        return memory

    def _remove(self, client: _Local, farewell: int | None) -> None:
        if client.relay:
            client.relay.close()
        self._fabric.remove(client, farewell)
        # Its memory must go now, not when a collection finds the cycles.
        client.memory = client.relay = None
        asyncio.get_running_loop().remove_reader(client.connection.fileno())
        client.connection.close()


def _give_up(loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
    """Ranks would wait for ever on a fabric that had dropped a request."""
    loop.default_exception_handler(context)
    if "handle" in context:
        os._exit(1)


def serve(listener: socket.socket) -> None:
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(_give_up)
    loop.run_until_complete(_Switch(listener).run())
