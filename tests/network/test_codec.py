import dataclasses
import enum
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

import msgspec
import pytest

from mulligan.protocol.messages import CaughtUp, Deliver, Deposit, Proceed, Snapshot, Stop
from mulligan.protocol.points import Block, unpack_blocks
from mulligan.protocol.wire import Codec, Malformed, Packed
from tests.harness.tiers import variations

from .samples import KINDS, damaged, sample

CODEC = Codec(KINDS)


def spelled(value):
    """Equality alone takes a plain tuple for a Block, and 1 for True."""
    if dataclasses.is_dataclass(value):
        return type(value), spelled(vars(value))
    if isinstance(value, dict):
        return [(spelled(key), spelled(item)) for key, item in value.items()]
    if isinstance(value, tuple):
        return getattr(value, "_fields", ()), [spelled(item) for item in value]
    return type(value), value


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_every_kind_comes_back_as_it_went(kind):
    for seed in range(10):
        message = sample(kind, Random(seed))
        assert spelled(CODEC.unpack(CODEC.pack(message))) == spelled(message)


def test_blocks_that_came_packed_are_passed_on():
    message = Deposit(unpack_blocks(b"\1" + bytes(15)), Snapshot(()))
    assert CODEC.unpack(CODEC.pack(message)).blocks == (Block(1, 0),)


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass(frozen=True)
class Envelope:
    inner: Packed
    either: Stop | Deliver | None
    details: Mapping[str, Any]
    names: Sequence[str]
    ranks: set[int]
    colour: Colour


@pytest.mark.parametrize("either", [Stop("why"), Deliver(1), None])
def test_a_message_holds_other_messages_and_free_form_details(either):
    codec = Codec([Envelope])
    message = Envelope(CODEC.pack(Proceed()), either, {"a": [1, None]}, ("x",), {1, 2}, Colour.RED)
    assert codec.unpack(codec.pack(message)) == message


def test_two_sides_may_list_different_kinds():
    fewer = Codec([Stop])
    assert fewer.unpack(CODEC.pack(Stop("why"))) == Stop("why")
    with pytest.raises(Malformed, match="unknown kind"):
        fewer.unpack(CODEC.pack(Proceed()))
    with pytest.raises(TypeError, match="Proceed is not among"):
        fewer.pack(Proceed())


def test_a_kind_that_cannot_be_sent_is_refused_at_the_start():
    with pytest.raises(TypeError, match="cannot hold"):
        Codec([dataclasses.make_dataclass("Anything", [("value", object)])])


@pytest.mark.parametrize(
    ("message", "fields"),
    [
        (Deliver(1), [b"1"]),
        (Deliver(1), []),
        (Deliver(1), [1, 2]),
        (Stop(""), [b"\xff"]),
        (CaughtUp(0, range(0)), [0, [0, 1, 0]]),
        (Deposit((), Snapshot(())), [b"half a block", [[], 0, False, False, False]]),
    ],
)
def test_wrong_fields_are_refused(message, fields):
    with pytest.raises(Malformed, match=type(message).__name__):
        CODEC.unpack(Packed(CODEC.pack(message).data[:4] + msgspec.msgpack.encode(fields)))


@pytest.mark.parametrize("seed", [0, *variations(*range(1, 20))])
def test_damaged_bytes_give_a_sound_message_or_malformed(seed):
    random, refused = Random(seed), 0
    for kind in KINDS:
        data = CODEC.pack(sample(kind, random)).data
        for _ in range(100):
            try:
                message = CODEC.unpack(Packed(damaged(data, random)))
            except Malformed:
                refused += 1
            else:
                assert type(CODEC.unpack(CODEC.pack(message))) is kind
    assert refused > 50 * len(KINDS)
