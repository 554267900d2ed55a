"""Servers, dialers and a cable between them, on loopback and in one event loop."""

import asyncio
import contextlib
import functools
import inspect

import grpc

from mulligan.network import streams
from mulligan.network.credentials import Credentials
from mulligan.network.dialer import Dialer
from mulligan.network.server import Server
from mulligan.network.tls import SERVER_NAME
from mulligan.protocol.wire import Message

TIMEOUT = 20


class Note(Message, tag=1000):
    number: int
    data: bytes = b""


SECRET = b"s" * 32
CREDENTIALS = Credentials(SECRET, "job")


async def until(condition):
    while not (result := condition()):
        await asyncio.sleep(0.002)
    return result


class Side:
    """All that has happened at a server or a dialer. It answers a question with the question."""

    def __init__(self):
        self.links, self.heard, self.reasons = [], [], []

    def on_link(self, link):
        self.links.append(link)
        link.on_message, link.on_closed = self.heard.append, self.reasons.append
        link.on_question = lambda question: self.heard.append(question) or question

    async def link(self, number=0):
        await until(lambda: len(self.links) > number)
        return self.links[number]


class Cable:
    """Passes bytes on, and breaks each connection after `allowance()` of them."""

    def __init__(self, port):
        self.port, self.allowance = port, lambda: float("inf")
        self.seen, self.breaks = bytearray(), 0
        self.connections = self.open_connections = 0
        self._writers = set()
        self.upward, self.downward = asyncio.Event(), asyncio.Event()
        """Clear one to hold up the bytes to the server, or those from it."""
        self.upward.set()
        self.downward.set()

    def sever(self):
        self.allowance = lambda: 0
        for writer in self._writers:
            writer.transport.abort()

    def mend(self):
        self.allowance = lambda: float("inf")

    async def serve(self, reader, writer):
        left = self.allowance()
        self.connections += 1
        self.open_connections += 1

        async def pump(source, sink, is_open):
            nonlocal left
            self._writers.add(sink)
            with contextlib.suppress(OSError), contextlib.closing(sink):
                while left > 0 and (data := await source.read(1 << 16)):
                    await is_open.wait()
                    self.seen += data
                    sink.write(data[: min(left, len(data))])
                    left -= len(data)

        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port)
            await asyncio.gather(
                pump(reader, far_writer, self.upward), pump(far_reader, writer, self.downward)
            )
            self.breaks += left <= 0
        self.open_connections -= 1


class Stage(contextlib.AsyncExitStack):
    def __init__(self):
        super().__init__()
        self.errors = []
        """What has reached the loop's exception handler. A test takes out those that it expects."""
        self._servers = []
        """The collector would take a held-up cable with its tasks, and that is reported as an error."""

    async def server(self, port=0, credentials=CREDENTIALS, host="127.0.0.1", **options):
        side = Side()
        side.server = Server(credentials, side.on_link, **options)
        side.port = await side.server.start(host, port)
        self.push_async_callback(side.server.stop)
        return side

    def dialer(self, port, credentials=CREDENTIALS, host="127.0.0.1", **options):
        side = Side()
        side.dialer = Dialer(credentials, f"{host}:{port}", side.on_link, **options)
        self.callback(side.dialer.close)
        return side

    async def listen(self, serve):
        self._servers.append(serve)
        listener = await asyncio.start_server(serve, "127.0.0.1", 0)
        self.callback(listener.close)
        return listener.sockets[0].getsockname()[1]

    async def pair(self, cabled=False, **options):
        server = await self.server()
        self.cable = Cable(server.port)
        dialer = self.dialer(await self.listen(self.cable.serve) if cabled else server.port, **options)
        await dialer.link()
        return server, dialer

    async def bare_server(self, carry, credentials=CREDENTIALS.server):
        """For frames that no server would send. Without credentials it is plaintext. Returns the port."""
        server, address = grpc.aio.server(), "127.0.0.1:0"
        handlers = {streams.DIRECT: grpc.stream_stream_rpc_method_handler(carry)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(streams.SERVICE, handlers)])
        port = (
            server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        )
        await server.start()
        self.push_async_callback(server.stop, None)
        return port

    async def call(self, port, credentials=CREDENTIALS.client, method=streams.DIRECT):
        """A bare stream, for frames that no dialer would send. Without credentials it is plaintext."""
        target = f"ipv4:127.0.0.1:{port}"
        options = [("grpc.ssl_target_name_override", SERVER_NAME), ("grpc.enable_http_proxy", 0)]
        channel = (
            grpc.aio.secure_channel(target, credentials, options)
            if credentials
            else grpc.aio.insecure_channel(target, options)
        )
        await self.enter_async_context(channel)
        return channel.stream_stream(f"/{streams.SERVICE}/{method}")


def staged(test):
    """Runs a coroutine as a test, with a Stage as its first argument."""

    async def run(arguments):
        async with Stage() as stage:
            asyncio.get_running_loop().set_exception_handler(lambda _, error: stage.errors.append(error))
            await asyncio.wait_for(test(stage, **arguments), TIMEOUT)
        assert not stage.errors, stage.errors

    @functools.wraps(test)
    def plain(**arguments):
        asyncio.run(run(arguments))

    plain.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
    return plain
