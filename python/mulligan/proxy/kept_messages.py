"""What this rank has received from other stages of its pipeline, in a file of the agent's.

dispatch/messages.c fills the file's pages. The channel says for which stretch of the log none is missing.
"""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from mulligan._native import ffi, lib
from mulligan.host.memory import MIB
from mulligan.protocol import messages
from mulligan.protocol.channel import Channel, DamagedLog, map_file, unmap
from mulligan.proxy.loop import END
from mulligan.proxy.pinning import PinnedFile
from mulligan.proxy.vendor import check, state

_PAGE: int = lib.MG_MESSAGE_PAGE
_PINNED_AT_ONCE = 32 * MIB  # more is pinned in the background, and no message is kept that finds no room
_SMALL_COLLECTIVES = MIB // 16


def _messages_in(page: Any) -> Iterator[tuple[int, Any]]:
    """Each with its offset."""
    offset, unit = 0, ffi.sizeof("mg_message")
    while offset < page.used:
        message = ffi.cast("mg_message *", ffi.cast("char *", page + 1) + offset)
        yield offset, message
        offset += unit + -(-message.bytes // unit) * unit


class KeptMessages:
    def __init__(self, file: int, channel: Channel) -> None:
        self._file, self._pinned, self._log = file, PinnedFile(file), channel
        self._address = self._mapped_bytes = 0
        self._pinned_pages = ffi.NULL
        self._crossing = tuple(s for s in range(lib.MG_MAX_COMMS) if state.channel.comms[s].is_crossing)
        self._step_bytes = self._counted_from = 0
        state.messages.has_crossings = bool(self._crossing)
        if not os.fstat(file).st_size:  # a checkpoint brings the channel back, but not the file
            state.channel.messages_until = 0

    def stop(self) -> tuple[int, int]:
        """As a recovery begins. Returns the positions between which none is missing."""
        channel = state.channel
        if channel.messages_until == END:  # then up to the first group that the last proxy did not get to
            tail, channel.messages_until = channel.tail, channel.dispatched
            with contextlib.suppress(DamagedLog):
                later = self._log.records(channel.dispatched, tail)
                channel.messages_until = next((at for at, each in later if each.op == lib.MG_OP_group), tail)
        return channel.messages_since, channel.messages_until

    def at_gate(self, order: messages.KeepMessages) -> None:
        """Lets go of what no replay needs any more, and makes room for the next step's."""
        channel, counted = state.channel, state.messages
        if order.crossing != self._crossing:
            for slot in {*self._crossing, *order.crossing}:
                channel.comms[slot].is_crossing = slot in order.crossing
            self._crossing, counted.has_crossings = order.crossing, bool(order.crossing)
            channel.messages_until = counted.exchanged = counted.collected = 0
        if not self._crossing and os.fstat(self._file).st_size and lib.mg_device_is_idle():
            self._give_back_pages()
        latest = counted.received // max(state.step - self._counted_from, 1)
        counted.received, self._counted_from = 0, state.step
        self._step_bytes = max(latest, self._step_bytes * 7 // 8)  # a step may have several updates
        if not self._is_worthwhile:
            channel.messages_until = min(channel.messages_until, state.cursor)
        elif channel.messages_until == END:
            channel.messages_since = max(channel.messages_since, order.since)
            self._make_room()

    def at_snapshot(self, position: int, order: messages.Snapshot) -> None:
        """Memory is still as it was there. After a missing message, this is where keeping begins again."""
        channel = state.channel
        if channel.messages_until == END:  # under a lease, the gate's order is an old one
            newest = order.kept[0].position if order.kept else 0
            channel.messages_since = max(channel.messages_since, newest)
        elif self._is_worthwhile:
            channel.messages_since, channel.messages_until = position, END
            self._make_room(at_once=self._budget)  # or the first message might be missing again

    def rewind(self, position: int, is_snapshot: bool) -> None:
        """For a recovery, whose replay keeps the later messages again. The device must be idle."""
        channel = state.channel
        if not self._is_in_use:
            return
        state.messages.page, state.messages.received, self._counted_from = ffi.NULL, 0, state.step
        for page in self._pages():
            if page.used and page.last >= position:
                later = (offset for offset, message in _messages_in(page) if message.position >= position)
                page.used, page.last = next(later, page.used), position
        if is_snapshot:
            channel.messages_since, channel.messages_until = position, END
        elif channel.messages_until >= position:
            channel.messages_since, channel.messages_until = min(channel.messages_since, position), END

    def pin_for_replay(self) -> None:
        """After `rewind`. Pinning holds up other calls, so this is for when the proxy has none to make."""
        if self._is_in_use:
            self._make_room()

    def between(self, start: int, end: int) -> list[tuple[int, list[Any]]]:
        """In order, the position of each NCCL group that crossed stages, and what it wrote."""
        groups = defaultdict(list)
        for page in self._pages():
            for _, message in _messages_in(page):
                if start <= message.position < end:
                    groups[message.position].append(message)
        return sorted(groups.items())

    @property
    def _is_in_use(self) -> bool:
        return bool(state.messages.has_crossings and os.fstat(self._file).st_size)

    @property
    def _is_worthwhile(self) -> bool:
        """Ranks that mostly reduce or gather with each other are no pipeline, whatever else they send."""
        counted = state.messages
        is_pipeline = counted.has_crossings and counted.collected <= counted.exchanged + _SMALL_COLLECTIVES
        return bool(is_pipeline and self._step_bytes < self._budget)

    @property
    def _budget(self) -> int:
        """The log's, which follows the host's free memory."""
        return int(min(state.log_bytes, state.channel.log_limit)) // _PAGE * _PAGE

    def _pages(self) -> Iterator[Any]:
        """Pinned or not. They stay in place until the file has grown."""
        if (size := os.fstat(self._file).st_size) > self._mapped_bytes:
            if self._mapped_bytes:
                unmap(self._address, self._mapped_bytes)
            self._address, self._mapped_bytes = map_file(self._file, size), size
        return (ffi.cast("mg_message_page *", self._address + at) for at in range(0, size, _PAGE))

    def _make_room(self, at_once: int = _PINNED_AT_ONCE) -> None:
        self._list_pinned_pages()
        if (lacking := 2 * self._step_bytes // _PAGE + 2 - lib.mg_free_message_pages()) <= 0:
            return
        size = os.fstat(self._file).st_size
        if (wanted := min((state.messages.page_count + lacking) * _PAGE, self._budget)) > size:
            os.ftruncate(self._file, size := wanted)
        if size - self._pinned.pinned_bytes <= at_once and lib.mg_device_is_idle():
            self._pinned.cover(size)
        self._pinned.pin_in_background()
        self._list_pinned_pages()

    def _give_back_pages(self) -> None:
        check(lib.mg_finish_message_copies())
        state.messages.page, state.messages.page_count = ffi.NULL, 0
        os.ftruncate(self._file, 0)
        self._pinned.drop_cut_pages()

    def _list_pinned_pages(self) -> None:
        if (count := self._pinned.pinned_bytes // _PAGE) > state.messages.page_count:
            addresses = [next(self._pinned.spans(index * _PAGE, _PAGE))[0] for index in range(count)]
            pages = [ffi.cast("mg_message_page *", address) for address in addresses]
            state.messages.pages = self._pinned_pages = ffi.new("mg_message_page *[]", pages)
            state.messages.page_count = count
