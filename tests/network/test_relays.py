"""Links that go by way of a relay, which may come, go or misbehave."""

import asyncio
import contextlib
import gc
from random import Random

import grpc
import pytest

from mulligan.network import streams
from mulligan.network.streams import State
from mulligan.protocol import wire
from mulligan.rpc.link_pb2 import Batch, Frame, Greeting, Item
from tests.harness.tiers import variation, variations

from .samples import damaged
from .stage import Cable, Note, staged, until


async def relay_to(stage, port):
    relay = await stage.server(relay_to=f"127.0.0.1:{port}")
    relay.address = f"127.0.0.1:{relay.port}"
    return relay


async def move(side, address):
    side.dialer.via(address)
    await until(
        lambda: (
            side.dialer.state is (State.RELAYED if address else State.DIRECT) and side.links[-1].is_connected
        )
    )


@contextlib.asynccontextmanager
async def traffic(*sides):
    """Both sides talk meanwhile. Afterwards each has heard it all, once and in order, on its first link."""
    sent, answers = [], []

    async def talk():
        while True:
            sent.append(note := Note(len(sent), bytes(len(sent) % 7 * 1000)))
            sides[len(sent) % 2].links[0].send(note)
            answers.append(asyncio.create_task(sides[1 - len(sent) % 2].links[0].ask(note)))
            await asyncio.sleep(0.001)

    talking = asyncio.create_task(talk())
    await until(lambda: len(sent) > 3)
    yield
    count = len(sent)
    await until(lambda: len(sent) > count + 3)
    talking.cancel()
    assert await asyncio.gather(*answers) == sent
    await asyncio.gather(*(side.links[0].flush() for side in sides))
    for side in sides:
        assert (side.heard, len(side.links), side.reasons) == (sent, 1, [])


@pytest.mark.parametrize("rounds", [2, *variations(30)])
@staged
async def test_a_busy_link_moves_to_a_relay_and_back(stage, rounds):
    server, dialer = await stage.pair()
    relay = await relay_to(stage, server.port)
    async with traffic(server, dialer):
        for address in [relay.address, None] * rounds:
            await move(dialer, address)
    assert relay.links == []


@staged
async def test_the_direct_connection_closes_without_a_garbage_collection(stage):
    server, dialer = await stage.pair(cabled=True)
    gc.disable()
    stage.callback(gc.enable)
    await move(dialer, (await relay_to(stage, server.port)).address)
    await until(lambda: not stage.cable.open_connections)


@staged
async def test_dialers_share_one_connection_and_keep_their_own_links(stage):
    server = await stage.server()
    cable = Cable(server.port)
    relay = await relay_to(stage, await stage.listen(cable.serve))
    dialers = [stage.dialer(server.port) for _ in range(4)]
    for dialer in dialers:
        await dialer.link()
        await move(dialer, relay.address)
    notes = [Note(number, bytes(100_000)) for number in range(4)]
    answers = [dialer.links[0].ask(note) for dialer, note in zip(dialers, notes, strict=True)]
    assert await asyncio.gather(*answers) == notes
    assert cable.open_connections == 1 and len(cable.seen) > 800_000
    dialers[0].dialer.close()
    await until(lambda: server.reasons)
    assert await dialers[1].links[0].ask(Note(9)) == Note(9) and dialers[1].dialer.state is State.RELAYED


@pytest.mark.parametrize(
    "how", ["stops", "loses its connection", *variations("hangs", "has a silent connection")]
)
@staged
async def test_a_link_outlives_its_relay(stage, how):
    server, dialer = await stage.pair()
    upstream = Cable(server.port)
    relay = await relay_to(stage, await stage.listen(upstream.serve))
    downstream = Cable(relay.port)
    await move(dialer, f"127.0.0.1:{await stage.listen(downstream.serve)}")
    async with traffic(server, dialer):
        if how == "stops":
            await relay.server.stop()
        elif how == "loses its connection":
            upstream.sever()
        else:
            cable = downstream if how == "hangs" else upstream
            cable.upward.clear()
            cable.downward.clear()
        await until(lambda: dialer.dialer.state is not State.RELAYED)


@pytest.mark.parametrize("leads_to", ["another server", "a closed port", *variations("nothing")])
@staged
async def test_a_relay_that_leads_astray_is_left(stage, leads_to):
    server, dialer = await stage.pair()
    other = await stage.server()
    relay = await (stage.server() if leads_to == "nothing" else relay_to(stage, other.port))
    if leads_to == "a closed port":
        await other.server.stop()
    downstream = Cable(relay.port)
    async with traffic(server, dialer):
        dialer.dialer.via(f"127.0.0.1:{await stage.listen(downstream.serve)}")
        await until(lambda: downstream.connections and not downstream.open_connections)
    assert dialer.dialer.state is not State.RELAYED and other.links == relay.links == []


@variation
@staged
async def test_a_restarted_server_gives_a_relayed_dialer_a_new_link(stage):
    server, dialer = await stage.pair()
    relay = await relay_to(stage, server.port)
    await move(dialer, relay.address)
    await server.server.stop()
    restarted = await stage.server(server.port)
    await dialer.link(1)
    await move(dialer, relay.address)
    assert await dialer.links[1].ask(Note(1)) == Note(1) and restarted.heard == [Note(1)]


@pytest.mark.parametrize("seed", [0, *variations(*range(1, 10))])
@staged
async def test_a_damaged_batch_ends_at_most_its_own_connection(stage, seed):
    server, bystander = await stage.pair()
    await move(bystander, (await relay_to(stage, server.port)).address)
    random, method = Random(seed), await stage.call(server.port, method=streams.MUX)
    for number in range(40):
        frames = (
            Frame(version=wire.VERSION, greeting=Greeting(session=b"name %d" % number, attempt=1)),
            Frame(items=[Item(kind=Item.QUESTION, body=wire.encode(Note(number)))]),
        )
        batch = Batch(
            opened={1: "host"}, streams=[1, 1], frames=[each.SerializeToString() for each in frames]
        )
        data = damaged(batch.SerializeToString(), random)
        with contextlib.suppress(grpc.RpcError):
            async for _ in method(iter([data, data])):
                pass
    assert len(server.links) > 1 and len(server.heard) < 40
    assert await bystander.links[0].ask(Note(0)) == Note(0) and bystander.dialer.state is State.RELAYED
