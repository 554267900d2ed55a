"""What two sides that are connected can count on."""

import asyncio
import os
import socket

import pytest

from mulligan.errors import MulliganError
from mulligan.network.dialer import Dialer
from mulligan.network.link import FRAME_BYTES, LinkClosed
from mulligan.protocol import wire
from tests.harness.tiers import variation, variations

from .stage import CREDENTIALS, Note, staged, until


@staged
async def test_messages_and_questions_keep_one_order_both_ways(stage):
    server, dialer = await stage.pair()
    for near, far in ((server, dialer), (dialer, server)):
        link = await near.link()
        link.send(Note(0), wire.pack(Note(1)))
        answer = link.ask(Note(2))
        link.send(Note(3))
        await link.flush()
        assert far.heard == [Note(number) for number in range(4)]
        assert await answer == Note(2)
        assert link.remote_host == "127.0.0.1"


@staged
async def test_an_answer_is_seen_before_what_was_sent_after_it(stage):
    server, dialer = await stage.pair()
    server.links[0].on_message = server.links[0].send
    answer = dialer.links[0].ask(Note(0))
    dialer.links[0].send(Note(1))
    assert (await answer, dialer.heard) == (Note(0), [])
    assert await until(lambda: dialer.heard) == [Note(1)]


@staged
async def test_a_slow_answer_holds_up_no_other_and_may_be_given_up(stage):
    server, dialer = await stage.pair()
    link, slow = dialer.links[0], [asyncio.Future(), asyncio.Future()]
    server.links[0].on_question = lambda note: slow[note.number] if note.number < 2 else note
    unwanted, wanted = (asyncio.create_task(link.ask(Note(number))) for number in range(2))
    assert await link.ask(Note(2)) == Note(2)
    unwanted.cancel()
    for number, answer in enumerate(slow):
        answer.set_result(Note(10 + number))
    assert await wanted == Note(11)


@staged
async def test_a_failing_handler_does_not_end_the_link(stage):
    def fail(note):
        raise [MulliganError("no such rank"), KeyError("bug")][note.number]

    server, dialer = await stage.pair()
    server.links[0].on_question = server.links[0].on_message = fail
    dialer.links[0].send(Note(1))
    with pytest.raises(MulliganError, match="internal error on the other side: KeyError"):
        await dialer.links[0].ask(Note(1))
    with pytest.raises(MulliganError, match=r"^no such rank$"):
        await dialer.links[0].ask(Note(0))
    assert [type(stage.errors.pop()["exception"]) for _ in range(2)] == [KeyError, KeyError]


@pytest.mark.parametrize("server_closes", [True, *variations(False)])
@staged
async def test_a_close_comes_after_the_last_message_and_a_new_link_follows(stage, server_closes):
    server, dialer = await stage.pair()
    near, far = (server, dialer) if server_closes else (dialer, server)
    near.links[0].on_question = lambda note: asyncio.Future()
    unanswered = far.links[0].ask(Note(0))
    near.links[0].send(Note(1))
    near.links[0].close("enough")
    near.links[0].send(Note(2))
    await near.links[0].flush()
    for answer in (unanswered, near.links[0].ask(Note(3))):
        with pytest.raises(LinkClosed, match="enough"):
            await answer
    assert (far.heard, far.reasons, near.reasons) == ([Note(1)], ["enough"], [])
    assert await (await dialer.link(1)).ask(Note(4)) == Note(4)


@pytest.mark.parametrize("background", [False, *variations(True)])
@pytest.mark.parametrize("size", [5 << 20, *variations(FRAME_BYTES - 100)])
@staged
async def test_large_messages_arrive_whole(stage, size, background):
    server, dialer = await stage.pair(background=background)
    note = Note(0, os.urandom(1 << 20) * (size >> 20) + bytes(size % (1 << 20)))
    dialer.links[0].send(note)
    assert [await dialer.links[0].ask(note), *server.heard].count(note) == 3


@pytest.mark.parametrize("server_sends", [True, *variations(False)])
@staged
async def test_megabytes_arrive_without_waiting_for_a_round_trip(stage, server_sends):
    server, dialer = await stage.pair(cabled=True)
    near, far = (server, dialer) if server_sends else (dialer, server)
    back = stage.cable.upward if server_sends else stage.cable.downward
    back.clear()
    near.links[0].send(note := Note(0, bytes(4 << 20)))
    assert await until(lambda: far.heard) == [note]
    back.set()


@staged
async def test_a_message_over_the_limit_ends_the_link_and_says_so(stage):
    server, dialer = await stage.pair()
    dialer.links[0].send(Note(0, bytes(FRAME_BYTES)))
    assert await until(lambda: server.reasons) == dialer.reasons == ["a message is over 64 MiB"]


@pytest.mark.parametrize(("background", "service"), [(False, 0), (True, 1 << 2)])
@staged
async def test_only_background_packets_are_marked_as_lower_effort(stage, background, service):
    server, _ = await stage.pair(background=background)
    marks = []
    for number in map(int, os.listdir("/proc/self/fd")):
        try:
            with socket.fromfd(number, socket.AF_INET6, socket.SOCK_STREAM) as each:
                if each.getpeername()[1] == server.port:
                    marks.append(each.getsockopt(socket.IPPROTO_IP, socket.IP_TOS))
        except (OSError, IndexError):
            continue
    assert marks == [service]


@pytest.mark.parametrize("host", ["localhost", *variations("[::1]")])
@staged
async def test_a_host_may_be_a_name_or_an_ipv6_address(stage, host):
    server = await stage.server(host=host)
    link = await stage.dialer(server.port, host=host).link()
    assert await link.ask(Note(0)) == Note(0)


@staged
async def test_a_port_in_use_is_named(stage):
    server = await stage.server()
    with pytest.raises(MulliganError, match=f"port {server.port} of 127.0.0.1: Address already in use"):
        await stage.server(server.port)


@pytest.mark.parametrize("address", ["localhost", ":80", "localhost:0", "localhost:65536", "localhost:http"])
def test_a_bad_address_is_refused(address):
    with pytest.raises(MulliganError, match="HOST:PORT"):
        Dialer(CREDENTIALS, address, print)


@variation
@staged
async def test_many_dialers_at_once_each_get_one_link(stage):
    server = await stage.server()
    dialers = [stage.dialer(server.port) for _ in range(256)]
    for number, dialer in enumerate(dialers):
        assert await (await dialer.link()).ask(Note(number)) == Note(number)
    assert len(server.links) == len(dialers)
