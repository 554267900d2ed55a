"""What a dump records beside CRIU's own images."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from mulligan.errors import CriuError
from mulligan.host import disks
from mulligan.protocol.routes import Route

_NAME = "tree.json"


class Shared(NamedTuple):
    """A descriptor that the tree shares with outside processes. The pid is the one in the images."""

    pid: int
    fd: int
    name: str


class Read(NamedTuple):
    """A file that has to be the same at a restore. A folder has no fingerprint."""

    path: str
    fingerprint: str | None


class SavedFile(NamedTuple):
    """A file that a restore puts back. `copy` is a file of the dump, unless only the size was kept."""

    path: str
    size: int
    mode: int
    owner: int
    group: int
    copy: str | None
    extents: Sequence[Sequence[int]]
    """The start and end of each part that is not a hole. The copy holds only these, concatenated."""
    modified: int | None = None
    """Its mtime, if the tree could change it in place and only the size was kept."""


class Connection(NamedTuple):
    """One end of a TCP connection that a restore makes anew."""

    holders: Sequence[tuple[int, int]]
    """Each pid in the images, with its descriptor."""
    route: Route
    family: int
    is_blocking: bool
    options: Sequence[tuple[int, int, str]]
    unread: str
    """These bytes, and each option's value, are in hexadecimal."""
    has_sent_end: bool
    has_received_end: bool


@dataclass
class DumpManifest:
    # Each process's pid as the dumper saw it, and in the images.
    pids: list[tuple[int, int]] = field(default_factory=list)
    shared: list[Shared] = field(default_factory=list)
    read: list[Read] = field(default_factory=list)
    written: list[SavedFile] = field(default_factory=list)
    # Files that CRIU was told to leave to us, by the key that it stores in place of their path.
    paths: dict[str, str] = field(default_factory=dict)
    nameless: dict[str, SavedFile] = field(default_factory=dict)
    # Of the dump's other files. CRIU never returns from restoring memory out of one that is too short.
    sizes: dict[str, int] = field(default_factory=dict)
    # None if CRIU has saved them itself, as it can for root.
    connections: list[Connection] | None = None

    def complete(self, folder: Path) -> None:
        self.sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
        with disks.create(folder / _NAME) as file:  # msgspec's own JSON refuses paths that are not UTF-8
            file.write(json.dumps(msgspec.to_builtins(self)).encode())

    @classmethod
    def remove(cls, folder: Path, names: Sequence[str]) -> None:
        """Takes files out of a dump. They must be put back for a restore."""
        manifest = cls.of(folder)
        for name in (*names, _NAME):
            (folder / name).unlink()
        manifest.complete(folder)

    @classmethod
    def of(cls, folder: Path) -> "DumpManifest":
        try:
            manifest = msgspec.convert(json.loads((folder / _NAME).read_bytes()), cls)
        except (ValueError, msgspec.ValidationError) as error:
            raise CriuError(f"{folder / _NAME} is damaged: {error}") from None
        for name, size in manifest.sizes.items():
            if (folder / name).stat().st_size != size:
                raise CriuError(f"{folder / name} is damaged")
        return manifest
