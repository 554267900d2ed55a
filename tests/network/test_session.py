"""Two links with no network between them, so that a test decides the fate of every frame."""

import asyncio
import collections
from random import Random

import pytest

from mulligan.network.link import Link
from mulligan.rpc.link_pb2 import Frame
from tests.harness.tiers import variations

from .stage import Note, Side, staged


class Wire:
    """One direction of one connection."""

    def __init__(self, link, peer):
        self.link, self.frames = link, collections.deque()
        link.attach(self, peer.received)

    def wake(self): ...
    def drop(self): ...

    def write(self):
        if (frame := self.link.take_frame()) is not None:
            self.frames.append(frame)


class Pair:
    def __init__(self):
        self.sides, self.links = (Side(), Side()), (Link(), Link())
        for side, link in zip(self.sides, self.links, strict=True):
            side.on_link(link)
        self.reconnect()

    def reconnect(self):
        self.wires = Wire(*self.links), Wire(*reversed(self.links))

    async def deliver(self, sender):
        if frames := self.wires[sender].frames:
            self.links[1 - sender].receive(self.wires[1 - sender], frames.popleft())
            await asyncio.sleep(0)

    async def settle(self):
        """Returns how many frames it took."""
        count = 0
        while True:
            while any(link._held for link in self.links):
                await asyncio.sleep(0)
            for wire in self.wires:
                wire.write()
            if not (senders := [sender for sender, wire in enumerate(self.wires) if wire.frames]):
                return count
            for sender in senders:
                await self.deliver(sender)
            count += len(senders)


@pytest.mark.parametrize("seed", [0, *variations(*range(1, 20))])
@staged
async def test_hundreds_of_breaks_lose_and_repeat_nothing(stage, monkeypatch, seed):
    async def flush(near):
        count = len(sent[near])
        await pair.links[near].flush()
        assert len(pair.sides[1 - near].heard) >= count

    monkeypatch.setattr("mulligan.network.link.FRAME_BYTES", 400)  # A backlog takes several frames.
    random, pair = Random(seed), Pair()
    sent, asked, flushes = ([], []), {}, []
    for number in range(4000):
        near, note = random.randrange(2), Note(number, bytes(random.randrange(50)))
        match random.choice(["send", "ask", "flush", "break", "break in a frame", *["write", "deliver"] * 4]):
            case "send":
                sent[near].append(note)
                pair.links[near].send(note)
            case "ask":
                sent[near].append(note)
                asked[note] = asyncio.create_task(pair.links[near].ask(note))
            case "flush":
                flushes.append(asyncio.create_task(flush(near)))
                await asyncio.sleep(0)
            case "write":
                pair.wires[near].write()
            case "deliver":
                await pair.deliver(near)
            case "break":
                pair.reconnect()
            case "break in a frame":
                asyncio.get_running_loop().call_soon(pair.reconnect)
                await pair.deliver(near)
                await asyncio.sleep(0)
    await pair.settle()
    assert [(side.heard, side.reasons) for side in pair.sides] == [(sent[1], []), (sent[0], [])]
    assert await asyncio.gather(*asked.values()) == list(asked)
    await asyncio.gather(*flushes)


@staged
async def test_messages_of_one_turn_share_a_frame_and_cost_no_receipt(stage):
    pair = Pair()
    for number in range(3):
        pair.links[0].send(Note(number))
    assert (await pair.settle(), len(pair.sides[1].heard)) == (1, 3)


@staged
async def test_a_side_that_only_listens_lets_the_other_forget_now_and_then(stage):
    pair = Pair()
    for _ in range(200):
        pair.links[0].send(Note(0, bytes(988)))
        pair.wires[0].write()
        await pair.deliver(0)
        pair.wires[1].write()
    receipts = [Frame.FromString(frame).received for frame in pair.wires[1].frames]
    assert receipts == [65, 130, 195]
