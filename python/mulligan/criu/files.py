"""The files that a tree holds: what a dump keeps of them, and what a restore checks and puts back."""

import contextlib
import errno
import hashlib
import itertools
import os
import stat
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO

from mulligan.criu.errors import CriuError
from mulligan.criu.images import Images
from mulligan.criu.manifest import Manifest, Read, Saved
from mulligan.criu.tree import Held, inode_of
from mulligan.memory import GIB, KIB, MIB

LARGEST_COPY = 16 * MIB
# CRIU saves unlinked files itself, but its limit on their size has only 32 bits. We take the large ones.
LARGEST_GHOST = GIB
_SHARED_MEMORY = "/dev/shm/"
_NOT_FILES = ("/proc/", "/sys/", "/memfd:", "/SYSV", "/anon_hugepage", "/dev/zero", "/[aio]")
_SAMPLES = 16
_SAMPLE_SIZE = 16 * KIB

Inode = tuple[int, int]


class Keeper:
    """Decides what to keep of each file. The tree stays frozen for as long as this is in use."""

    def __init__(self, held: Iterable[Held], behind_outside: Collection[Inode], manifest: Manifest) -> None:
        self._manifest = manifest
        self._written: list[tuple[str, Held]] = []
        self._read: list[tuple[str, Held]] = []
        self._nameless: dict[str, Held] = {}
        uses = defaultdict(list)
        for file in held:
            if file.target.startswith("/") and not file.target.startswith(_NOT_FILES):
                uses[file.inode].append(file)
        for inode, same in uses.items():
            if stat.S_ISREG(same[0].status.st_mode) and inode not in behind_outside:
                self._classify(same)
            elif stat.S_ISDIR(same[0].status.st_mode) and not same[0].unlinked:
                manifest.read.append(Read(same[0].path, None))

    def externals(self) -> list[str]:
        return [*self._manifest.paths, *self._nameless]

    def save(self, folder: Path) -> None:
        names = (f"file-{number}" for number in itertools.count())
        for path, file in self._read:
            self._manifest.read.append(Read(path, _fingerprint(file.link)))
        for path, file in self._written:
            whole = path.startswith(_SHARED_MEMORY) or file.status.st_size <= LARGEST_COPY
            self._manifest.written.append(_save(file, path, folder / next(names) if whole else None))
        saved: dict[Inode, Saved] = {}
        for key, file in self._nameless.items():
            if file.inode not in saved:
                saved[file.inode] = _save(file, file.path, folder / next(names))
            self._manifest.nameless[key] = saved[file.inode]

    def _classify(self, uses: list[Held]) -> None:
        file = uses[0]
        if file.status.st_nlink == 0 and file.status.st_blocks * 512 <= LARGEST_GHOST:
            return
        path = _present_name(uses)
        if path is None:
            self._nameless.update((use.key, file) for use in uses)
            return
        # sem_open() maps a temporary name, links the real one and removes the first. CRIU would keep such a
        # file alive through a link of its own, which is left behind and does not survive a reboot.
        if any(use.unlinked for use in uses):
            self._manifest.paths.update((use.key, path) for use in uses)
        written = path.startswith(_SHARED_MEMORY) or any(use.access != os.O_RDONLY for use in uses)
        (self._written if written else self._read).append((path, file))


def in_transit(pids: Iterable[int]) -> Iterator[Held]:
    """Tensors on their way through a queue, which PyTorch knows by name and nobody need have open."""
    for pid in pids:
        for path in Path(_SHARED_MEMORY).glob(f"torch_{pid}_*"):
            yield Held(pid, None, str(path), str(path), path.stat(), 0, os.O_RDWR)


def _present_name(uses: list[Held]) -> str | None:
    file = uses[0]
    # NFS gives such a name to a removed file until it is closed.
    if file.status.st_nlink == 0 or os.path.basename(file.path).startswith(".nfs"):
        return None
    if named := next((use for use in uses if not use.unlinked), None):
        return named.path
    with contextlib.suppress(FileNotFoundError), os.scandir(os.path.dirname(file.path)) as entries:
        return next((entry.path for entry in entries if entry.inode() == file.status.st_ino), None)
    return None


def _save(file: Held, path: str, copy: Path | None) -> Saved:
    status = file.status
    extents = []
    if copy:
        copy.touch(0o600)
        with open(file.link, "rb") as source, open(copy, "wb") as target:
            extents = list(_extents(source, 0, status.st_size))
            for start, end in extents:
                source.seek(start)
                target.writelines(_blocks(source, end - start))
    mode, name = stat.S_IMODE(status.st_mode), copy.name if copy else None
    modified = status.st_mtime_ns if not copy and file.access == os.O_RDWR else None
    return Saved(path, status.st_size, mode, status.st_uid, status.st_gid, name, extents, modified)


def check(manifest: Manifest) -> None:
    """Raises unless every file is as it was or can be made so."""
    for path, fingerprint in manifest.read:
        if not os.path.exists(path):
            raise CriuError(f"{path} is gone, and the job was using it")
        if fingerprint and not (os.path.isfile(path) and _fingerprint(path) == fingerprint):
            raise CriuError(f"{path} has changed, and the job was using it")
    for file in manifest.written:
        if os.path.exists(file.path) and not os.path.isfile(file.path):
            raise CriuError(f"{file.path} is no longer a file, and the job was writing to it")
        if not file.copy and not (os.path.exists(file.path) and os.path.getsize(file.path) >= file.size):
            raise CriuError(
                f"{file.path} is gone or has shrunk, and was too large to keep a copy of; "
                f"put back its first {file.size} bytes"
            )


def doubtful(manifest: Manifest) -> list[Path]:
    """Those too large to copy that the tree both reads and writes, and that have been written since."""
    return [Path(file.path) for file in manifest.written if file.modified not in (None, _modified(file.path))]


def _modified(path: str) -> int | None:
    return os.stat(path).st_mtime_ns if os.path.exists(path) else None


def put_back(manifest: Manifest, folder: Path, spared: Collection[Inode], aside: Path) -> list[Path]:
    """Returns the files that had changed, but for shared memory of which nothing was lost."""
    changed = []
    for file in manifest.written:
        path = Path(file.path)
        in_memory = file.path.startswith(_SHARED_MEMORY)
        copy = folder / file.copy if file.copy else None
        if not path.exists():
            assert copy
            _create(file, copy)
            if not in_memory:
                changed.append(path)
            continue
        status = path.stat()
        intact = copy is None or _starts_with(path, file, copy)
        if inode_of(status) in spared or (intact and status.st_size == file.size):
            continue
        if not (in_memory and path.name.startswith("sem.")):
            _set_aside(path, file.size if intact else 0, aside)
            changed.append(path)
        if copy and in_memory:
            path.unlink()  # Whoever still has the old one mapped is not disturbed.
            _create(file, copy)
        elif copy and not intact:
            with open(path, "wb") as target:
                _unpack(file, copy, target)
        else:
            os.truncate(path, file.size)
    return changed


@contextlib.contextmanager
def nameless(manifest: Manifest, folder: Path) -> Iterator[dict[str, int]]:
    """New files for those that had no name, as the descriptors that CRIU has to inherit, by key."""
    with contextlib.ExitStack() as stack:
        made: dict[str | None, int] = {}
        for file in {file.copy: file for file in manifest.nameless.values()}.values():
            assert file.copy
            home = next(parent for parent in Path(file.path).parents if parent.is_dir())
            target = stack.enter_context(tempfile.TemporaryFile(dir=home))
            _fill(target, file, folder / file.copy)
            made[file.copy] = target.fileno()
        yield {key: made[file.copy] for key, file in manifest.nameless.items()}


def correct(images: Images, manifest: Manifest) -> None:
    with images.edit("files") as entries:
        for file in (entry.reg for entry in entries if entry.HasField("reg")):
            file.ClearField("size")  # check() has seen to it, and knows which files may differ.
            if file.ext and file.name in manifest.nameless:
                file.flags &= ~os.O_NOFOLLOW  # CRIU opens it through a link in /proc.
            elif file.ext and file.name in manifest.paths:
                file.name, file.ext = manifest.paths[file.name], False


def remove_ghosts(images: Images) -> None:
    """CRIU gives an unlinked file a name while it restores. One that it left behind would stop the next."""
    paths = {entry.id: entry.reg.name for entry in images.read("files")}
    for remap in images.read("remap-fpath"):
        with contextlib.suppress(OSError):
            os.unlink(f"{paths[remap.orig_id]}.cr.{remap.remap_id:x}.ghost")


def _create(file: Saved, copy: Path) -> None:
    os.makedirs(os.path.dirname(file.path), exist_ok=True)
    with open(file.path, "xb") as target:
        _fill(target, file, copy)


def _fill(target: IO[bytes], file: Saved, copy: Path) -> None:
    with contextlib.suppress(PermissionError):  # Some file systems have no owners, or none for root.
        os.fchown(target.fileno(), file.owner, file.group)
        os.fchmod(target.fileno(), file.mode)
    _unpack(file, copy, target)


def _set_aside(path: Path, start: int, aside: Path) -> None:
    aside.mkdir(parents=True, exist_ok=True)
    name = path.name[:200] + (f".from-{start}" if start else "")
    names = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(2)))
    kept = next(aside / name for name in names if not (aside / name).exists())
    kept.touch(0o600, exist_ok=False)
    with open(path, "rb") as source, open(kept, "wb") as target:
        size = os.fstat(source.fileno()).st_size
        for first, end in list(_extents(source, start, size)):
            source.seek(first)
            target.seek(first - start)
            target.writelines(_blocks(source, end - first))
        target.truncate(size - start)
        os.fsync(target.fileno())


def _unpack(file: Saved, copy: Path, target: IO[bytes]) -> None:
    with open(copy, "rb") as source:
        for start, end in file.extents:
            target.seek(start)
            target.writelines(_blocks(source, end - start))
    target.truncate(file.size)


def _starts_with(path: Path, file: Saved, copy: Path) -> bool:
    with open(path, "rb") as present, open(copy, "rb") as past:
        if os.fstat(present.fileno()).st_size < file.size:
            return False
        for start, end in (*file.extents, (file.size, file.size)):
            if any(block.count(0) != len(block) for block in _blocks(present, start - present.tell())):
                return False
            if any(present.read(len(block)) != block for block in _blocks(past, end - start)):
                return False
    return True


def _extents(file: IO[bytes], position: int, end: int) -> Iterator[tuple[int, int]]:
    try:
        while position < end and (start := file.seek(position, os.SEEK_DATA)) < end:
            position = min(end, file.seek(start, os.SEEK_HOLE))
            yield start, position
    except OSError as error:
        if error.errno != errno.ENXIO:  # Which only says that the rest is a hole.
            raise


def _blocks(file: IO[bytes], size: int) -> Iterator[bytes]:
    """The next `size` bytes, with zeros for any that another process has cut off meanwhile."""
    for done in range(0, size, MIB):
        wanted = min(MIB, size - done)
        yield file.read(wanted).ljust(wanted, b"\0")


def _fingerprint(path: str) -> str:
    """Samples, because PyTorch maps gigabytes. No times, because another host's copy has its own."""
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256()
        stride = max(_SAMPLE_SIZE, size // _SAMPLES)
        for offset in (*range(0, size, stride), max(0, size - _SAMPLE_SIZE)):
            digest.update(os.pread(file.fileno(), _SAMPLE_SIZE, offset))
    return f"{size}:{digest.hexdigest()[:32]}"
