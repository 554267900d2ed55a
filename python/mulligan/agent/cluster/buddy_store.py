"""Holds other nodes' checkpoint parts in memory: as a buddy's copy, or while their ranks move here."""

import asyncio
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from mulligan.agent.cluster.peers import Peers
from mulligan.checkpoints.manifest import STAGING
from mulligan.checkpoints.store import Choice, name_of, open_verified
from mulligan.errors import MulliganError, say
from mulligan.host import disks, linux
from mulligan.host.memory import MIB, available_memory, format_size
from mulligan.host.progress import Progress
from mulligan.job.settings import Cluster
from mulligan.network.link import Link
from mulligan.protocol.cluster_messages import Chunk, Offer, Ship

_CHUNK_BYTES = 2 * MIB


class _Part:
    """The files concatenated in a memfd, which is freed however the agent exits."""

    def __init__(self, offer: Offer) -> None:
        self.offer, self.size, self.received = offer, offer.size, 0
        self._file = open(linux.memfd_create("mulligan-part"), "r+b", buffering=0)  # noqa: SIM115

    def add(self, data: bytes) -> None:
        if self.received + len(data) > self.size:
            raise MulliganError("a copy is longer than its offer said")
        self.received += self._file.write(data)

    def chunks(self, start: int, size: int) -> Iterator[bytes]:
        for offset in range(start, start + size, _CHUNK_BYTES):
            yield os.pread(self._file.fileno(), min(_CHUNK_BYTES, start + size - offset), offset)


def _chunks_in(folder: Path, offer: Offer) -> Iterator[bytes]:
    for name, _ in offer.files:
        with open(folder / name, "rb") as file:
            while data := file.read(_CHUNK_BYTES):
                yield data


class BuddyStore:
    def __init__(self, peers: Peers, cluster: Cluster, folder: Path) -> None:
        """`folder` takes a copy's files, when it is to be restored."""
        self._peers, self._folder = peers, folder
        self._budget, self._timeout = cluster.buddy_memory, cluster.timeout
        peers.on_link = self._accept
        self._parts: dict[int, _Part] = {}
        """The newest complete part of each node rank."""
        self._moving: _Part | None = None

    def copies(self) -> dict[int, int]:
        return {node_rank: part.offer.number for node_rank, part in self._parts.items()}

    async def ship(self, order: Ship, folder: Path | None, progress: Progress | None) -> None:
        """Sends a part, from the folder or else from memory."""
        progress = progress or Progress()
        try:
            offer, chunks = self._source(order, folder)
            progress.expect(offer.size)
            async with self._peers.dial(order.to, not order.is_urgent, self._timeout) as link:
                await asyncio.wait_for(link.ask(offer), self._timeout)
                while data := await asyncio.to_thread(next, chunks, b""):
                    start = time.monotonic()
                    await asyncio.wait_for(link.ask(Chunk(data)), self._timeout)
                    progress.advance(len(data))
                    if not order.is_urgent:  # it rests as long as the chunk took, to yield on a busy network
                        await asyncio.sleep(time.monotonic() - start)
        except asyncio.TimeoutError:
            raise MulliganError("the other node has stopped answering") from None
        except OSError as error:
            raise MulliganError(f"cannot read {error.filename}: {error.strerror}") from None

    def take_move(self) -> Choice:
        """On another thread."""
        part, self._moving = self._moving, None
        if part is None:
            raise MulliganError("the processes have not arrived")
        return self._unpack(part)

    def take_copy(self, node_rank: int, numbers: range) -> Choice | None:
        """On another thread."""
        part = self._parts.get(node_rank)
        if part is None or part.offer.number not in numbers:
            return None
        try:
            return self._unpack(part)
        except MulliganError as error:
            say(f"{error}; the disk is used")
            return None

    def tidy(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _source(self, order: Ship, folder: Path | None) -> tuple[Offer, Iterator[bytes]]:
        if folder:
            found = (path for path in folder.rglob("*") if not path.is_relative_to(folder / STAGING))
            paths = sorted(path for path in found if path.is_file())
            files = tuple((str(path.relative_to(folder)), path.stat().st_size) for path in paths)
            offer = Offer(order.node_rank, order.number, order.is_move, order.is_urgent, files)
            if files:
                return offer, _chunks_in(folder, offer)
        elif (part := self._parts.get(order.node_rank)) and part.offer.number == order.number:
            offer = Offer(order.node_rank, order.number, False, order.is_urgent, part.offer.files)
            return offer, part.chunks(0, part.size)
        raise MulliganError(f"{name_of(order.number)} is gone")

    def _accept(self, link: Link) -> None:
        arriving: list[_Part] = []

        def on_question(question: object) -> None:
            if isinstance(question, Offer):
                arriving[:] = [self._make_room(question)]
            elif isinstance(question, Chunk) and arriving:
                arriving[0].add(question.data)
                if arriving[0].received == arriving[0].size:
                    self._keep(arriving.pop())
            else:
                raise MulliganError("a copy must begin with its offer")

        link.on_question, link.on_closed = on_question, lambda reason: arriving.clear()

    def _make_room(self, offer: Offer) -> _Part:
        for name, size in offer.files:
            if size < 0 or PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise MulliganError(f"a copy names the file {name!r}")
        part = _Part(offer)
        others = sum(each.size for node_rank, each in self._parts.items() if node_rank != offer.node_rank)
        room = available_memory() if offer.is_urgent else self._budget - others
        if part.size > room:
            limit = "the free memory" if offer.is_urgent else "--buddy-memory"
            left = format_size(max(room, 0))
            raise MulliganError(f"it takes {format_size(part.size)}, and {limit} leaves {left}")
        if (old := self._parts.get(offer.node_rank)) and not offer.is_move and old.size + part.size > room:
            del self._parts[offer.node_rank]
        return part

    def _keep(self, part: _Part) -> None:
        if part.offer.is_move:
            self._moving = part
        else:
            self._parts[part.offer.node_rank] = part

    def _unpack(self, part: _Part) -> Choice:
        self.tidy()
        folder, start = self._folder / name_of(part.offer.number), 0
        try:
            for each in (self._folder, folder):
                each.mkdir(mode=0o700)
            for name, size in part.offer.files:
                (folder / name).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with disks.create(folder / name) as file:
                    file.writelines(part.chunks(start, size))
                start += size
        except OSError as error:
            raise MulliganError(f"cannot write {error.filename or folder}: {error.strerror}") from None
        return Choice(open_verified(folder), {})
