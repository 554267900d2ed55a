"""A peer that has the secret but sends nonsense ends its own link, and no other."""

import asyncio
import contextlib
import os
import zlib
from random import Random

import grpc
import msgspec
import pytest

from mulligan.network import streams
from mulligan.network.link import FRAME_BYTES
from mulligan.network.streams import State
from mulligan.protocol import wire
from mulligan.rpc.link_pb2 import Frame, Greeting, Item
from tests.harness.tiers import variation, variations

from .samples import damaged
from .stage import Note, staged, until

BODY = wire.encode(Note(7, b"data"))


def frame(*items, **fields):
    return Frame(items=items, version=wire.VERSION, **fields).SerializeToString()


def greeting(session=None, attempt=1, **fields):
    return frame(greeting=Greeting(session=session or os.urandom(16), attempt=attempt), **fields)


async def greeted(method, first):
    call = method()
    await call.write(first)
    assert Frame.FromString(await call.read()).greeting.session
    return call


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: b"\xff" * 9, "frame is malformed"),
        (lambda: frame(received=1), "never sent"),
        (lambda: frame(Item(body=BODY), first=1), "out of order"),
        (lambda: frame(Item(body=BODY[:2] + b"what")), "unknown kind"),
        (lambda: frame(Item(body=b"what")), "another version"),
        (lambda: frame(Item(body=BODY[:-1])), "Note is malformed"),
        (lambda: frame(Item(kind=9, body=BODY)), "makes no sense"),
        (lambda: frame(Item(kind=Item.ANSWER, body=BODY)), "makes no sense"),
        (lambda: bytes(FRAME_BYTES + 1), "over 64 MiB"),
    ],
)
@staged
async def test_a_bad_frame_ends_the_link_and_both_sides_hear_why(stage, make, reason):
    server, bystander = await stage.pair()
    call = await greeted(await stage.call(server.port), greeting())
    await call.write(make())
    (last,) = Frame.FromString(await call.read()).items
    assert (last.kind, [last.body.decode()], server.heard) == (Item.CLOSE, server.reasons, [])
    assert reason in server.reasons[0]
    assert await bystander.links[0].ask(Note(0)) == Note(0)


@pytest.mark.parametrize(
    ("size", "reason"),
    [(9, "a frame is malformed"), *variations((2 * FRAME_BYTES + 1, "a frame is over 64 MiB"))],
)
@staged
async def test_a_dialer_ends_the_link_on_a_bad_frame_and_makes_another(stage, size, reason):
    async def carry(_, context):
        first = Frame.FromString(await context.read())
        await context.write(frame(greeting=first.greeting))
        if not first.ending.session:
            await context.write(b"\xff" * size)
        await context.read()

    dialer = stage.dialer(await stage.bare_server(carry))
    await dialer.link(1)
    assert (dialer.reasons, dialer.heard) == ([reason], [])


@variation
@staged
async def test_a_frame_that_grpc_will_not_take_in_is_refused(stage):
    server, bystander = await stage.pair()
    call = await greeted(await stage.call(server.port), greeting())
    with contextlib.suppress(*streams.BROKEN):
        await call.write(bytes(2 * FRAME_BYTES + 1))
    assert await call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert await bystander.links[0].ask(Note(0)) == Note(0)


@pytest.mark.parametrize("seed", [0, *variations(*range(1, 10))])
@staged
async def test_damaged_frames_never_harm_the_server(stage, seed):
    def spoil(data):
        return damaged(data, random) if random.random() < 0.3 else data

    random = Random(seed)
    server, bystander = await stage.pair()
    method = await stage.call(server.port)
    for _ in range(100):
        items = (
            Item(kind=kind, body=spoil(BODY)) for kind in random.choices(range(6), (9, 9, 1, 1, 1, 1), k=3)
        )
        frames = spoil(greeting(random.randbytes(16))), spoil(frame(*items, wants_receipt=True))
        call = method()
        await call.write(frames[0])
        # After a bad greeting the stream is over, and a write would hide how it has ended.
        if (reply := await call.read()) and Frame.FromString(reply).greeting.session:
            await call.write(frames[1])
            await call.done_writing()
        while await call.read() is not grpc.aio.EOF:
            pass
        assert await call.code() == grpc.StatusCode.OK
    assert server.heard
    for depth in ("frame is malformed", "makes no sense", "unknown kind", "Note is malformed"):
        assert any(depth in reason for reason in server.reasons)
    assert await bystander.links[0].ask(Note(0)) == Note(0)


@staged
async def test_a_stream_that_was_held_up_cannot_displace_a_later_one(stage):
    server = await stage.server()
    method = await stage.call(server.port)
    current = await greeted(method, greeting(b"name", attempt=2))
    assert [reply async for reply in method(iter([greeting(b"name", attempt=1)]))] == []
    await current.write(frame(Item(body=BODY)))
    await until(lambda: server.heard)
    await greeted(method, greeting(b"name", attempt=3))
    assert await asyncio.wait_for(current.code(), 5) == grpc.StatusCode.OK
    assert (len(server.links), server.links[0].is_connected) == (1, True)


@pytest.mark.parametrize("version", [0, wire.VERSION + 1], ids=["1 or 2, which send none", "later"])
@staged
async def test_nodes_of_different_versions_both_learn_that(stage, version):
    async def other_server(_, context):
        first = Frame.FromString(await context.read())
        await context.write(Frame(version=version, greeting=first.greeting).SerializeToString())
        await context.read()

    dialer = stage.dialer(await stage.bare_server(other_server))
    await until(lambda: dialer.dialer.state is State.OTHER_VERSION)
    assert "another version of Mulligan" in dialer.dialer.problem and not dialer.links

    server = await stage.server()
    call = (await stage.call(server.port))()
    await call.write(Frame(version=version, greeting=Greeting(session=b"name")).SerializeToString())
    reply = Frame.FromString(await call.read())
    assert (reply.version, reply.greeting.session, server.links) == (wire.VERSION, b"name", [])
    # As versions 1 and 2 read it.
    (item,) = Frame.FromString(await call.read()).items
    assert item.body[:4] == zlib.crc32(b"mulligan.cluster.protocol.Dismissed").to_bytes(4, "little")
    _, reason, status = msgspec.msgpack.decode(item.body[4:], type=tuple[bytes, bytes, int])
    assert b"another version of Mulligan" in reason and status == 1
