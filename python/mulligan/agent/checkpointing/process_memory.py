"""Turns CRIU's images of the processes' pages into a checkpoint's chunks, and back.

A page's place in an image moves whenever a page before it comes or goes. So a chunk is a fixed stretch of a
process's addresses, with zeros where the image has no page. No help from the kernel is needed to tell what
has changed, since the bytes are compared.
"""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mulligan.checkpoints.chunk_writer import ChunkWriter, Group, Source
from mulligan.checkpoints.chunks import Buffer, bytes_of, read_index
from mulligan.checkpoints.draft import Draft
from mulligan.checkpoints.manifest import MEMORY, PROCESSES, STAGING
from mulligan.criu.images import PageImage, page_images
from mulligan.criu.manifest import DumpManifest
from mulligan.errors import MulliganError
from mulligan.host import disks, threads
from mulligan.host.memory import MIB, format_size

_CHUNK_BYTES = MIB


@dataclass
class _Stretch:
    name: str
    address: int
    spans: list[tuple[int, int, int]] = field(default_factory=list)
    """The start and the end of pages in the chunk, and their offset in the image."""


def _stretches(image: PageImage) -> list[_Stretch]:
    found: dict[int, _Stretch] = {}
    offset = 0
    for first, size in image.spans:
        for address in range(first - first % _CHUNK_BYTES, first + size, _CHUNK_BYTES):
            start, end = max(first - address, 0), min(first + size - address, _CHUNK_BYTES)
            stretch = found.setdefault(address, _Stretch(f"{image.owner} at {address:#x}", address))
            stretch.spans.append((start, end, offset))
            offset += end - start
    return list(found.values())


def _read(path: Path, stretch: _Stretch, data: memoryview) -> None:
    if sum(end - start for start, end, _ in stretch.spans) < len(data):
        np.frombuffer(data, np.uint8).fill(0)
    for start, end, offset in stretch.spans:
        disks.read_into(path, offset, data[start:end])


class Dump:
    def __init__(self, pycriu: Path, folder: Path) -> None:
        self._folder = folder
        # An image that holds more than plain pages, as a later CRIU's might, stays as it is.
        found = page_images(pycriu, folder)
        self._images = [each for each in found if (folder / each.name).stat().st_size == each.bytes]
        # A process that was forked, such as a loader's worker, has much of its parent's at the same address.
        groups: dict[int, Group] = {}
        for image in self._images:
            for stretch in _stretches(image):
                source = Source(
                    stretch.name, _CHUNK_BYTES, functools.partial(_read, folder / image.name, stretch)
                )
                groups.setdefault(stretch.address, Group([])).sources.append(source)
        self._groups = list(groups.values())
        self.bytes = _CHUNK_BYTES * sum(len(group.sources) for group in self._groups)

    def write(self, draft: Draft, last: Path | None) -> None:
        """Takes the pages out of the dump, and moves the rest into the checkpoint unless it is there."""
        writer = ChunkWriter(draft, MEMORY)
        writer.write([self._groups], last)
        writer.finish(self._groups)
        DumpManifest.remove(self._folder, [image.name for image in self._images])
        if self._folder != (kept := draft.folder / PROCESSES):
            kept.mkdir(mode=0o700)
            for path in self._folder.iterdir():
                with open(path, "rb") as source, disks.create(kept / path.name) as target:
                    shutil.copyfileobj(source, target)


@contextlib.contextmanager
def unpacked(pycriu: Path, checkpoint: Path, staging: Path) -> Iterator[Path]:
    """The dump as CRIU wrote it. It is made in the job folder's `staging`, or else in the checkpoint."""
    kept, chunks = checkpoint / PROCESSES, {chunk.name: chunk for chunk in read_index(checkpoint / MEMORY)}
    images, parent = _packed(pycriu, checkpoint), find_room(pycriu, checkpoint, staging)

    def unpack(image: PageImage) -> None:
        buffer = Buffer()
        with disks.create(folder / image.name) as file:
            for stretch in _stretches(image):
                words = buffer.load(checkpoint / MEMORY, chunks[stretch.name].layers, _CHUNK_BYTES)
                for start, end, offset in stretch.spans:
                    file.seek(offset)
                    file.write(bytes_of(words, end)[start:])

    try:
        shutil.rmtree(parent, ignore_errors=True)  # which a restore that was killed has left
        parent.mkdir(mode=0o700)
        folder = Path(tempfile.mkdtemp(dir=parent))
        for path in kept.absolute().iterdir():
            (folder / path.name).symlink_to(path)
        threads.in_parallel(unpack, images)
        yield folder
    finally:
        shutil.rmtree(parent, ignore_errors=True)


def _packed(pycriu: Path, checkpoint: Path) -> list[PageImage]:
    kept = checkpoint / PROCESSES
    return [image for image in page_images(pycriu, kept) if not (kept / image.name).exists()]


def find_room(pycriu: Path, checkpoint: Path, staging: Path) -> Path:
    """For `unpacked`. A disk is better than memory, which the processes are about to need."""
    folders = staging, checkpoint / STAGING
    size = sum(image.bytes for image in _packed(pycriu, checkpoint))

    def merit(folder: Path) -> tuple[bool, bool]:
        has_room = os.access(folder.parent, os.W_OK) and shutil.disk_usage(folder.parent).free > size
        return has_room, has_room and not disks.is_in_memory(folder.parent)

    if not merit(best := max(folders, key=merit))[0]:
        places = " or ".join(str(folder.parent) for folder in folders)
        raise MulliganError(
            f"its processes' memory needs {format_size(size)} for a moment; make room in {places}"
        )
    return best
