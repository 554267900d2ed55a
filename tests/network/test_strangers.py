"""Without the job's secret, nobody hears or is heard."""

import asyncio
import contextlib
from unittest import mock

import grpc
import pytest

from mulligan.network import streams
from mulligan.network.credentials import Credentials
from mulligan.network.streams import State
from mulligan.protocol import wire
from mulligan.rpc.link_pb2 import Batch, Frame, Greeting, Item

from .stage import CREDENTIALS, SECRET, Note, staged, until


def certificates(secret, purpose="job"):
    """The root, the client's key and certificate, and the server's."""
    with mock.patch("mulligan.network.credentials.grpc") as spy:
        Credentials(secret, purpose)
    root, *client = spy.ssl_channel_credentials.call_args.args
    return root, tuple(client), spy.ssl_server_credentials.call_args.args[0][0]


ROOT, CLIENT, SERVER = certificates(SECRET)
_, OTHER_CLIENT, OTHER_SERVER = certificates(b"x" * 32)
# These trust the server, so that it is the server that has to refuse.
CLIENTS = {
    "member": grpc.ssl_channel_credentials(ROOT, *CLIENT),
    "plaintext": None,
    "no secret": grpc.ssl_channel_credentials(ROOT),
    "wrong secret": grpc.ssl_channel_credentials(ROOT, *OTHER_CLIENT),
    "other job": grpc.ssl_channel_credentials(ROOT, *certificates(SECRET, "other job")[1]),
}


@pytest.mark.parametrize("method", [streams.DIRECT, streams.RELAY, streams.MUX])
@pytest.mark.parametrize("who", CLIENTS)
@staged
async def test_only_a_member_reads_or_injects(stage, who, method):
    server = entry = await stage.server()
    frames = [
        Frame(version=wire.VERSION, greeting=Greeting(session=b"name", attempt=1)),
        Frame(items=[Item(kind=Item.QUESTION, body=wire.encode(Note(0)))]),
    ]
    frames = [frame.SerializeToString() for frame in frames]
    if method == streams.RELAY:
        entry = await stage.server(relay_to=f"127.0.0.1:{server.port}")
    elif method == streams.MUX:
        frames = [Batch(opened={1: "host"}, streams=[1, 1], frames=frames).SerializeToString()]
    call, replies = (await stage.call(entry.port, CLIENTS[who], method))(), []
    with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
        for frame in frames:
            await call.write(frame)
        replies.append(await call.read())
    if who == "member":
        assert replies
        assert await until(lambda: server.heard) == [Note(0)]
    else:
        assert (await call.code(), replies, server.links) == (grpc.StatusCode.UNAVAILABLE, [], [])
    assert await (await stage.dialer(server.port).link()).ask(Note(1)) == Note(1)


@pytest.mark.parametrize(
    ("identity", "problem"),
    [(SERVER, None), (OTHER_SERVER, "has another secret"), (None, "does not answer as Mulligan would")],
    ids=["member", "wrong secret", "plaintext"],
)
@staged
async def test_an_impostor_that_would_take_anyone_gets_nothing(stage, identity, problem):
    heard = []

    async def overhear(_, context):
        heard.append(await context.read())

    port = await stage.bare_server(overhear, identity and grpc.ssl_server_credentials([identity]))
    dialer = stage.dialer(port)
    await until(lambda: heard or dialer.dialer.state is not State.STARTING)
    if problem is None:
        assert Frame.FromString(heard[0]).greeting.session
    else:
        assert (heard, dialer.links) == ([], [])
        assert problem in dialer.dialer.problem


@staged
async def test_a_node_of_another_job_is_told_why(stage):
    server = await stage.server(credentials=Credentials(SECRET, "other job"))
    dialer = stage.dialer(server.port, CREDENTIALS)
    await until(lambda: "belongs to another job" in dialer.dialer.problem)
    assert server.links == dialer.links == []


@staged
async def test_nothing_can_be_read_on_the_way(stage):
    _, dialer = await stage.pair(cabled=True)
    await dialer.links[0].ask(Note(0, b"weights " * 2000))
    assert len(stage.cable.seen) > 32_000
    assert b"weights" not in stage.cable.seen
    assert SECRET not in stage.cable.seen


@staged
async def test_noise_and_silence_on_the_port_hold_up_nobody(stage):
    server = await stage.server()
    _, silent = await asyncio.open_connection("127.0.0.1", server.port)
    stage.callback(silent.close)
    for noise in (b"GET / HTTP/1.1\r\n\r\n", b"\x16\x03\x01\xff\xff" + bytes(70_000), bytes(range(256))):
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            writer.write(noise)
            assert len(await reader.read()) < 10  # At most a TLS alert.
    assert await (await stage.dialer(server.port).link()).ask(Note(0)) == Note(0)
    assert len(server.links) == 1
