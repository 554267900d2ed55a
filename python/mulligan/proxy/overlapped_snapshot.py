"""A snapshot for which the job waits only while its private memory is copied. All else is behind the step.

- The weights and the optimizer's state should rest until the next update. Their copy counts if it has the
  checksums that the last update left, so they need no pass of their own before the device goes on.
- Gradients and outputs are left out if the script lets go of them while the weights are being copied. The
  others are copied last. Either counts only if no record could have reached them until then.
"""

import dataclasses
import functools
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mulligan._native import lib
from mulligan.host.memory import MIB
from mulligan.protocol import messages
from mulligan.protocol.points import Block, Point
from mulligan.protocol.pool import CHUNK_BYTES, Layout, chunks, split
from mulligan.proxy.checksums import Checksums
from mulligan.proxy.copier import NOWHERE, Copier, Copy, Item
from mulligan.proxy.loop import Loop
from mulligan.proxy.pinning import PinnedFile
from mulligan.proxy.vendor import state

MOST_UNPINNED = 32 * MIB
"""Bytes of one snapshot. More would be too slow to hide."""
_HEAD_START_SECONDS = 0.002  # for the device thread, which needs the GIL until it is back in the loop


class NeedsPinning(Exception):
    """The pool is to be pinned up to this place first."""

    def __init__(self, end: int) -> None:
        self.end = end


class _Seen(NamedTuple):
    """A block of several chunks, as the last snapshot found it."""

    checksum: int
    chunk_checksums: tuple[int, ...]
    is_dense: bool
    """All its chunks had changed, so it is not worth looking for any that have not."""


@dataclass
class Tools:
    """What one proxy's snapshots share."""

    loop: Loop
    copier: Copier
    pinned: PinnedFile
    checksums: Checksums
    seen: dict[Block, _Seen] = dataclasses.field(default_factory=dict)


class OverlappedSnapshot:
    def __init__(self, tools: Tools, here: Point, order: messages.Snapshot, device: int) -> None:
        self._tools, self._here, self._order, self._device = tools, here, order, device
        self._layout = Layout(order.kept, order.memory)
        self._saved: dict[Block, tuple[int, int]] = {}
        """Each chunk's checksum and place."""
        self._is_watching = self._has_copied_watched = False
        self.copied_bytes = 0

    def watch(self, blocks: set[Block]) -> set[Block]:
        """Of blocks that are presumed dead, returns those that need no copy before the device goes on."""
        channel, released, read = self._tools.loop.channel, set(), set[Block]()
        for position, record in channel.records(self._here.position, state.cursor):  # which have gone ahead
            if record.op == lib.MG_OP_release:
                release = channel.record(position, "release")
                released.add(Block(release.address, release.bytes))
            elif record.op == lib.MG_OP_download:
                source = channel.record(position, "download").src
                read |= {block for block in blocks if 0 <= source - block.address < block.bytes}
        if watched := blocks - read - released:
            self._is_watching = True
            self._tools.loop.watch(watched)
        return blocks - read

    def copy_private(self, blocks: Iterable[Block]) -> None:
        """The device must be idle. Only records that write nothing run meanwhile."""
        tools, saved = self._tools, chunks(blocks)
        tools.checksums.plan(saved)
        tools.checksums.queue()
        tools.loop.finish_own_work(overtaken=True)
        if items := self._place(zip(saved, tools.checksums.read(), strict=True)):
            tools.copier.queue_saving(items)
            tools.loop.finish_own_work(overtaken=True)

    def copy_weights(self, weights: Sequence[tuple[Block, int]]) -> Copy:
        """Each block comes with the checksum that it must have."""
        return self._tools.copier.start(self._device, functools.partial(self._copy_weights, weights))

    def copy_rest(self) -> Copy | None:
        """After the weights: the watched blocks that the script still has."""
        if self._has_copied_watched or not (self._is_watching and (blocks := self._tools.loop.watched)):
            return None
        self._has_copied_watched = True
        return self._tools.copier.start(self._device, functools.partial(self._copy_as_found, blocks))

    def result(self) -> Point:
        """Its chunks are in the order of their addresses."""
        saved = tuple(sorted(self._saved))
        checksums, places = (tuple(self._saved[chunk][field] for chunk in saved) for field in (0, 1))
        snapshot = dataclasses.replace(self._here, saved=saved, saved_sums=checksums, places=places)
        Layout((snapshot,), 0)  # which remembers it, so that the next begins sooner
        return snapshot

    def _place(self, found: Iterable[tuple[Block, int]]) -> list[Item]:
        """Returns the chunks that no earlier snapshot holds."""
        items = []
        for chunk, checksum in found:
            if (place := self._layout.find(chunk, checksum)) is None:
                place = self._layout.take(chunk.bytes)
                items.append(Item(chunk, self._device, place, checksum))
            self._saved[chunk] = checksum, place
        return self._admit(items)

    def _admit(self, items: list[Item]) -> list[Item]:
        pinned, self.copied_bytes = self._tools.pinned, self.copied_bytes + sum(i.chunk.bytes for i in items)
        if self._order.is_extra and not pinned.is_refused:
            limit = pinned.pinned_bytes
            beyond = [item for item in items if item.place + item.chunk.bytes > limit]
            if sum(item.chunk.bytes for item in beyond) > MOST_UNPINNED:
                raise NeedsPinning(max(item.place + item.chunk.bytes for item in beyond))
        return items

    def _parts(self, blocks: Iterable[Block], is_copied: bool) -> list[Item]:
        take, device = self._layout.take, self._device
        return [
            Item(chunk, device, take(chunk.bytes) if is_copied else NOWHERE, None, chunk.address - start)
            for start, size in blocks
            for chunk in split(start, size)
        ]

    # On a thread of the copier's. Each returns what had changed.

    def _copy_weights(self, weights: Sequence[tuple[Block, int]], cancelled: threading.Event) -> list[Block]:
        cancelled.wait(_HEAD_START_SECONDS)
        seen, stage = self._tools.seen, functools.partial(self._tools.copier.stage, cancelled=cancelled)
        known: dict[Block, int] = {}
        dense, unknown = list[Block](), list[Block]()
        for block, checksum in weights:
            if block.bytes <= CHUNK_BYTES:
                known[block] = checksum
            elif (old := seen.get(block)) and old.checksum == checksum:
                known.update(zip(split(*block), old.chunk_checksums, strict=True))
            else:
                (dense if old and old.is_dense else unknown).append(block)
        found = stage(self._parts(unknown, is_copied=False))
        known |= {chunk: each.checksum for chunk, each in found.items()}
        checked, unchecked = self._place(known.items()), self._admit(self._parts(dense, is_copied=True))
        copied = stage(checked + unchecked)
        if cancelled.is_set():
            return []
        changed = [item.chunk for item in checked if copied[item.chunk].checksum != item.checksum]
        for item in unchecked:
            found[item.chunk] = copied[item.chunk]
            self._saved[item.chunk] = copied[item.chunk].checksum, item.place
        self._tools.seen = now = {block: seen[block] for block, _ in weights if block in seen}
        for block, checksum in weights:
            if block.bytes > CHUNK_BYTES and Block(block.address, CHUNK_BYTES) in found:
                parts = [found[chunk] for chunk in split(*block)]
                if sum(each.share for each in parts) % 2**64 != checksum:
                    changed.append(block)
                    continue
                sums = tuple(each.checksum for each in parts)
                is_dense = all(
                    self._layout.find(*each) is None for each in zip(split(*block), sums, strict=True)
                )
                now[block] = _Seen(checksum, sums, is_dense)
        return changed

    def _copy_as_found(self, blocks: Sequence[Block], cancelled: threading.Event) -> list[Block]:
        items = self._admit([item._replace(offset=0) for item in self._parts(blocks, is_copied=True)])
        found = self._tools.copier.stage(items, cancelled)
        if not cancelled.is_set():
            self._saved |= {item.chunk: (found[item.chunk].checksum, item.place) for item in items}
        return []
