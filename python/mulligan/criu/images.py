"""Reads and edits CRIU's image files, with the message classes that pycriu has generated."""

import contextlib
import importlib
import itertools
import mmap
import struct
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mulligan.errors import CriuError

Message = Any  # The classes exist only once a pycriu has been found.

_COMMON_MAGIC = 0x54564319
# By the start of a file's name: its own magic number if we may have to create it, and its entries' class.
_KINDS = {
    "core": (None, "core.core_entry"),
    "fdinfo": (None, "fdinfo.fdinfo_entry"),
    "filelocks": (None, "file_lock.file_lock_entry"),
    "files": (None, "fdinfo.file_entry"),
    "ids": (None, "core.task_kobj_ids_entry"),
    "memfd": (0x48453499, "memfd.memfd_inode_entry"),
    "pstree": (None, "pstree.pstree_entry"),
    "remap": (None, "remap_file_path.remap_file_path_entry"),
    "tcp": (None, "tcp_stream.tcp_stream_entry"),
    "timens": (None, "timens.timens_entry"),
    "tty": (None, "tty.tty_info_entry"),
}
_PRESENT = 4  # a flag in a pagemap: the pages are in this dump's image
_import_lock = threading.Lock()


def message_class(pycriu: Path, name: str) -> Any:
    """`name` is like `rpc.criu_req`.

    The package itself is not imported: it loads all 80 modules, and changes sys.path and the environment.
    """
    module, _, member = name.partition(".")
    folders = [str(pycriu), str(pycriu / "images")]
    with _import_lock:
        sys.path.extend(folders)  # The modules import each other by their bare names.
        try:
            return getattr(importlib.import_module(f"{module}_pb2"), member)
        finally:
            for folder in folders:
                sys.path.remove(folder)


class Images:
    """A scratch folder of links to a dump's files. An edit replaces the link, so the dump never changes."""

    def __init__(self, pycriu: Path, dump: Path, scratch: Path) -> None:
        self._pycriu = pycriu
        self.folder = scratch
        for file in dump.absolute().glob("*.img"):
            (scratch / file.name).symlink_to(file)

    def new(self, name: str, /, **fields: object) -> Message:
        return message_class(self._pycriu, _kind(name)[1])(**fields)

    def read(self, name: str) -> list[Message]:
        """CRIU leaves out a file that would have no entries."""
        path = self.folder / f"{name}.img"
        return _entries(path, itertools.repeat(type(self.new(name)))) if path.exists() else []

    @contextlib.contextmanager
    def edit(self, name: str) -> Iterator[list[Message]]:
        entries = self.read(name)
        yield entries
        path = self.folder / f"{name}.img"
        if path.exists():
            header = path.read_bytes()[:8]
            path.unlink()
        elif entries:
            header = struct.pack("=II", _COMMON_MAGIC, _kind(name)[0])
        else:
            return
        path.write_bytes(header + b"".join(map(_framed, entries)))

    @contextlib.contextmanager
    def edit_with_payload(self, name: str) -> Iterator[tuple[Message, bytearray]]:
        """For a file with one entry, which raw bytes follow."""
        path = self.folder / f"{name}.img"
        data = path.read_bytes()
        end = 12 + struct.unpack_from("=I", data, 8)[0]
        entry, payload = self.new(name).FromString(data[12:end]), bytearray(data[end:])
        yield entry, payload
        path.unlink()
        path.write_bytes(data[:8] + _framed(entry) + payload)


class PageImage(NamedTuple):
    name: str
    owner: str
    """A process's pid, or the name of some shared memory."""
    spans: list[tuple[int, int]]
    """The address and size of each run of pages. The image has them one after another."""

    @property
    def bytes(self) -> int:
        return sum(size for _, size in self.spans)


def page_images(pycriu: Path, dump: Path) -> list[PageImage]:
    """As the dump's pagemaps describe them."""
    head, entry = (message_class(pycriu, f"pagemap.pagemap_{name}") for name in ("head", "entry"))
    images = []
    for path in sorted(dump.glob("pagemap-*.img")):
        first, *runs = _entries(path, itertools.chain([head], itertools.repeat(entry)))
        spans = [
            (run.vaddr, (run.nr_pages or getattr(run, "compat_nr_pages", 0)) * mmap.PAGESIZE)
            for run in runs
            if run.flags & _PRESENT
        ]
        images.append(PageImage(f"pages-{first.pages_id}.img", path.stem.removeprefix("pagemap-"), spans))
    return images


def _entries(path: Path, classes: Iterator[Any]) -> list[Message]:
    from google.protobuf.message import DecodeError

    data, entries, position = path.read_bytes(), [], 8
    try:
        while position < len(data):
            (size,) = struct.unpack_from("=I", data, position)
            entries.append(next(classes).FromString(data[position + 4 : position + 4 + size]))
            position += 4 + size
    except (struct.error, DecodeError):
        raise CriuError(f"{path.resolve()} is damaged") from None
    return entries


def _framed(entry: Message) -> bytes:
    data: bytes = entry.SerializeToString()
    return struct.pack("=I", len(data)) + data


def _kind(name: str) -> tuple[int | None, str]:
    return _KINDS[name.partition("-")[0]]
