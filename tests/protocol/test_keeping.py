"""A proxy's side of keeping a communicator. Its link answers while its device thread may still be running."""

from types import SimpleNamespace

import pytest
from mulligan._native import ffi, lib

from mulligan.protocol import messages
from mulligan.protocol.points import Communicator, Count
from mulligan.proxy.communicators import Communicators
from mulligan.proxy.vendor import Frozen, state

SLOT, REAL = 1, 0x1000


@pytest.fixture
def channel():
    state.channel = channel = ffi.new("mg_channel *")
    yield channel
    lib.mg_set_comm(SLOT, ffi.NULL)
    state.channel = ffi.NULL


def freeze(*_):
    raise Frozen


@pytest.mark.parametrize(
    "last_act",
    [
        lambda communicators: communicators.end(SimpleNamespace(comm=SLOT, aborted=False)),
        lambda communicators: communicators.rebuild((), (), (), freeze),
    ],
    ids=["the script ends it", "an overtaken recovery has no use for it"],
)
def test_a_rank_keeps_what_it_has_offered_as_its_peers_do(channel, last_act):
    sent, kept = [], []
    link = SimpleNamespace(send=lambda message, epoch: sent.append(message))
    communicators = Communicators(SimpleNamespace(link=link, rejections=(), drain=freeze), None)
    communicators.nccl = SimpleNamespace(is_sound=bool, abort_all_but=kept.extend, make=freeze)
    communicators.rewind({SLOT: Communicator("pair", 0, 0, (), Count(2, 0, 0))})
    communicators._hold(SLOT, REAL)
    channel.epoch = state.epoch + 1
    communicators.on_freeze(messages.Abort(channel.epoch, (), (), spared=frozenset({"pair"})))
    assert list(sent[0].counts) == ["pair"]
    with pytest.raises(Frozen):
        last_act(communicators)
    communicators.on_freeze(messages.Keep(frozenset({"pair"})))
    assert kept == [REAL]
