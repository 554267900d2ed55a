"""Connections break, and servers come and go."""

import asyncio
import subprocess
import sys
import time
from random import Random

import pytest

from mulligan.network.link import LinkClosed
from mulligan.network.streams import State
from tests.harness import hosts
from tests.harness.tiers import variation, variations

from .stage import Note, staged, until


@pytest.mark.parametrize(("seed", "breaks"), [(0, 3), *variations(*((seed, 20) for seed in range(1, 5)))])
@staged
async def test_broken_connections_lose_and_repeat_nothing(stage, seed, breaks):
    random = Random(seed)
    sides = await stage.pair(cabled=True)
    stage.cable.sever()
    stage.cable.allowance = lambda: random.randrange(1, random.choice([6_000, 100_000, 100_000]))
    sent, answers = [], []
    while stage.cable.breaks < breaks:
        if all(side.links[0].is_connected for side in sides) or random.random() < 0.05:
            sent.append(note := Note(len(sent), random.randbytes(random.randrange(2000))))
            sender, asker = random.sample(sides, 2)
            sender.links[0].send(note)
            answers.append(asyncio.create_task(asker.links[0].ask(note)))
        await asyncio.sleep(0.001)
    stage.cable.mend()
    assert await asyncio.gather(*answers) == sent
    await asyncio.gather(*(side.links[0].flush() for side in sides))
    for side in sides:
        assert (side.heard, len(side.links), side.reasons) == (sent, 1, [])


@pytest.mark.parametrize("server_closes", [True, *variations(False)])
@staged
async def test_a_close_without_a_connection_is_heard_of_later(stage, server_closes):
    server, dialer = await stage.pair(cabled=True)
    near, far = (server, dialer) if server_closes else (dialer, server)
    stage.cable.sever()
    await until(lambda: not near.links[0].is_connected)
    near.links[0].send(Note(0))
    near.links[0].close("gave up")
    with pytest.raises(LinkClosed, match="gave up"):
        await near.links[0].flush()
    stage.cable.mend()
    await dialer.link(1)
    assert (far.reasons, far.heard) == (["gave up"], [])


@staged
async def test_a_restarted_server_gives_a_new_link_and_gets_nothing_of_the_old(stage):
    server, dialer = await stage.pair(cabled=True)
    stage.cable.sever()
    await server.server.stop()
    answer = dialer.links[0].ask(Note(0))
    restarted = await stage.server(server.port)
    stage.cable.mend()
    with pytest.raises(LinkClosed, match="restarted"):
        await answer
    await (await dialer.link(1)).ask(Note(1))
    assert (restarted.heard, dialer.reasons) == ([Note(1)], ["the other side has restarted"])


@staged
async def test_a_dialer_waits_for_a_server_that_has_stopped(stage):
    server, dialer = await stage.pair()
    await server.server.stop()
    await until(lambda: dialer.dialer.state is State.REFUSED)
    assert dialer.reasons == ["the other side has stopped listening"]
    assert dialer.dialer.problem == f"127.0.0.1:{server.port} refuses the connection"
    await stage.server(server.port)
    await dialer.link(1)
    assert (dialer.dialer.problem, dialer.dialer.state) == ("", State.DIRECT)


@variation
@staged
async def test_a_server_that_is_too_busy_to_answer_pings_keeps_its_connections(stage):
    _, dialer = await stage.pair(cabled=True)
    stage.cable.upward.clear()
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(until(lambda: dialer.dialer.problem), 9)
    stage.cable.upward.set()
    assert await dialer.links[0].ask(Note(0)) == Note(0)


@pytest.mark.parametrize(
    ("order", "notice", "silence"), variations(("ask", 3, 0), ("ask", 3, 7), ("listen", 9, 0))
)
def test_a_cut_link_recovers_within_about_a_second_of_being_mended(order, notice, silence):
    """`silence` is how much longer the cut lasts once the dialer has noticed it."""

    def start(host, role):
        command = host.command(sys.executable, "-m", "tests.network.node", role)
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)

    def tell(order):
        print(order, file=dialer.stdin)
        return dialer.stdout.readline().strip()

    with hosts.network(2) as (near, far), start(near, "serve"), start(far, "dial") as dialer:
        assert tell("ask and wait for answers") == "0"
        far.cut()
        cut_at = time.monotonic()
        assert tell(f"{order} and wait for the break") == "0"
        assert time.monotonic() - cut_at < notice
        time.sleep(silence)
        far.mend()
        mended_at = time.monotonic()
        assert tell("ask and wait for answers") == ("0 1 2" if order == "ask" else "0 1")
        assert time.monotonic() - mended_at < 2
