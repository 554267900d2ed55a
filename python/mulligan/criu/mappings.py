"""The files that a stopped tree has mapped.

Only root may follow the links in /proc/PID/map_files. For another user, each file is found by its name or
through a descriptor of the tree's, and one that has neither is copied out of the processes' memory.
"""

import contextlib
import mmap
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mulligan.criu import tree
from mulligan.criu.tree import Held

_LEFT_TO_CRIU = ("/SYSV", "/anon_hugepage", "/[aio]")
# Bits of an entry in /proc/PID/pagemap.
_PRESENT_OR_SWAPPED, _FROM_FILE = 3 << 62, 1 << 61


class _Mapping(NamedTuple):
    pid: int
    start: int
    end: int
    offset: int
    file: tuple[bytes, int]
    """Its device and inode."""
    access: int
    is_shared: bool

    @property
    def link(self) -> str:
        return f"/proc/{self.pid}/map_files/{self.start:x}-{self.end:x}"


def _mappings(pid: int) -> list[_Mapping]:
    found = []
    for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
        span, permissions, offset, device, inode, *name = line.split(maxsplit=5)
        if name and name[0].startswith(b"/"):
            start, end = (int(address, 16) for address in span.split(b"-"))
            access = os.O_RDWR if permissions[1::2] == b"ws" else os.O_RDONLY
            file, is_shared = (device, int(inode)), permissions.endswith(b"s")
            found.append(_Mapping(pid, start, end, int(offset, 16), file, access, is_shared))
    return found


def _working_folder(pid: int) -> Held:
    return tree.held_through(pid, f"/proc/{pid}/cwd", os.O_RDONLY)


def held_by(pid: int) -> Iterator[Held]:
    """For root: each mapped file once for each kind of access, and the working folder."""
    if mappings := _mappings(pid):  # A zombie has none.
        for mapping in {(each.file, os.readlink(each.link), each.access): each for each in mappings}.values():
            yield tree.held_through(pid, mapping.link, mapping.access)
        yield _working_folder(pid)


class Substitutes:
    """Does the same for any user. It also fills a folder with the links that proxy/criu/ gives to CRIU."""

    def __init__(self, folder: Path, descriptors: Iterable[Held]) -> None:
        self._folder = folder
        self._open = {(held.status.st_ino, held.target): held for held in descriptors}
        self._names: dict[str, dict[int, str]] = {}
        self._copied: set[tuple[tuple[bytes, int], int, int]] = set()

    def held_by(self, pid: int) -> Iterator[Held]:
        if not (mappings := _mappings(pid)):
            return
        links = self._folder / f"proc/{tree.own_pid(pid)}/map_files"
        links.mkdir(parents=True)
        found: dict[tuple[tuple[bytes, int], str, int], tuple[Held, str]] = {}
        for before, mapping in zip([None, *mappings], mappings, strict=False):
            if (target := os.readlink(mapping.link)).startswith(_LEFT_TO_CRIU):
                continue
            if (key := (mapping.file, target, mapping.access)) not in found:
                found[key] = self._find(mapping, target)
                yield found[key][0]
            held, way = found[key]
            if held.is_copy:
                self._copy(mapping, way)
            if held.unlinked or not before or before.file != mapping.file or before.end != mapping.start:
                os.symlink(way, links / os.path.basename(mapping.link))
        yield _working_folder(pid)

    def _find(self, mapping: _Mapping, target: str) -> tuple[Held, str]:
        """Also returns the way to the file from inside the tree's namespaces."""
        pid, (device, inode), is_copy = mapping.pid, mapping.file, False
        if opened := self._open.get((inode, target)):
            way, link = f"/proc/{tree.own_pid(opened.pid)}/fd/{opened.fd}", opened.link
        else:
            if is_copy := (name := self._name_of(inode, target)) is None:
                (copy := self._folder / f"{device.decode()}-{inode}").touch(0o700)
            way = name or str(copy)
            link = f"/proc/{pid}/root{way}"
        return replace(tree.held_through(pid, link, mapping.access), target=target, is_copy=is_copy), way

    def _name_of(self, inode: int, target: str) -> str | None:
        if not target.endswith(tree.DELETED):
            return target
        if target.startswith(tree.IN_MEMORY):
            return None
        if (folder := os.path.dirname(target)) not in self._names:  # sem_open() links another name there.
            self._names[folder] = {}
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                self._names[folder] = {entry.inode(): entry.path for entry in entries if entry.is_file()}
        return self._names[folder].get(inode)

    def _copy(self, mapping: _Mapping, copy: str) -> None:
        """Pages that the process has changed for itself are not the file's. CRIU saves those."""
        pid, size, page = mapping.pid, mapping.end - mapping.start, mmap.PAGESIZE
        if (part := (mapping.file, mapping.offset, size)) in self._copied:
            return
        with (
            open(f"/proc/{pid}/mem", "rb", buffering=0) as memory,
            open(f"/proc/{pid}/pagemap", "rb") as pagemap,
            open(copy, "r+b", buffering=0) as file,
        ):
            pagemap.seek(mapping.start // page * 8)
            entries, length, is_whole = memoryview(pagemap.read(size // page * 8)).cast("Q"), 0, True
            for entry in entries:
                if not mapping.is_shared and entry & _PRESENT_OR_SWAPPED and not entry & _FROM_FILE:
                    is_whole = False
                else:
                    try:
                        data = os.pread(memory.fileno(), page, mapping.start + length)
                    except OSError:  # The file ends here.
                        break
                    if data.count(0) < page:
                        os.pwrite(file.fileno(), data, mapping.offset + length)
                length += page
            file.truncate(max(mapping.offset + length, os.fstat(file.fileno()).st_size))
        if is_whole:
            self._copied.add(part)
