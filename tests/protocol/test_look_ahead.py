"""The proxy reads the channel field by field, while the host goes on."""

from types import SimpleNamespace

import pytest
from mulligan._native import lib

from mulligan.proxy import updates

SIZE = 8
RECORDS = {
    at: SimpleNamespace(op=op, size=SIZE, thread=1)
    for at, op in ((0, lib.MG_OP_update_begin), (SIZE, lib.MG_OP_update_end))
}


class Host:
    """After some reads of its fields, it logs up to a position and begins to wait for the GPU."""

    starved = polled = 0

    def __init__(self, reads, end):
        self._reads, self._end = reads, end

    def _read(self, before):
        self._reads -= 1
        return before if self._reads >= 0 else self._end

    tail = property(lambda self: self._read(SIZE))
    awaited = property(lambda self: self._read(0))


def look_ahead(monkeypatch, host, stop=lib.MG_DONE):
    monkeypatch.setattr(updates, "state", SimpleNamespace(cursor=0, channel=host))
    constants = {name: getattr(lib, name) for name in dir(lib) if name.startswith("MG_")}
    monkeypatch.setattr(updates, "lib", SimpleNamespace(**constants, mg_scan_update=lambda at, *_: at))
    loop = SimpleNamespace(channel=SimpleNamespace(record=RECORDS.get), run=lambda *_: stop)
    return updates.look_ahead(loop)


@pytest.mark.parametrize("reads", range(4))
def test_a_wait_just_after_the_update_does_not_keep_it_from_being_held(monkeypatch, reads):
    assert look_ahead(monkeypatch, Host(reads, 2 * SIZE)) == updates.Update(end=SIZE, calls=2)


def test_a_wait_inside_the_update_does(monkeypatch):
    assert "waits for the GPU" in look_ahead(monkeypatch, Host(1, SIZE)).obstacle


def test_a_slow_host_is_waited_for_unless_it_polls(monkeypatch):
    assert not look_ahead(monkeypatch, Host(6, 2 * SIZE), lib.MG_TIMED_OUT).obstacle
    monkeypatch.setattr(Host, "polled", SIZE)
    assert "waits for the GPU" in look_ahead(monkeypatch, Host(6, 2 * SIZE), lib.MG_TIMED_OUT).obstacle
