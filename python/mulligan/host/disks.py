"""Files on disk: which file system holds them, who owns them, and how to write and verify them."""

import contextlib
import errno
import fcntl
import functools
import hashlib
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from mulligan.errors import MulliganError
from mulligan.host.progress import Progress

_IN_MEMORY = ("tmpfs", "ramfs")
_LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs")
_POD_SCRATCH = "kubernetes.io~empty-dir"


class _Mount(NamedTuple):
    kind: str = ""
    root: str = ""
    """The folder of the file system that is mounted."""
    point: str = "/"


def _mount_of(path: Path) -> _Mount:
    descriptor = os.open(path, os.O_PATH)
    try:
        facts = Path(f"/proc/self/fdinfo/{descriptor}").read_text().splitlines()
        device = os.fstat(descriptor).st_dev
    finally:
        os.close(descriptor)
    return _read_mount(next(fact.split()[1] for fact in facts if fact.startswith("mnt_id:")), device)


@functools.lru_cache
def _read_mount(number: str, device: int) -> _Mount:
    """The device is there for the cache, since the numbers of mounts are used again."""
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).splitlines():
        mount, _, source = line.partition(" - ")
        if (fields := mount.split())[0] == number:
            point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), fields[4])
            return _Mount(source.split()[0], fields[3], point)
    return _Mount()


def mount_point(path: Path) -> str:
    return _mount_of(path).point


def is_in_memory(path: Path) -> bool:
    return _mount_of(path).kind in _IN_MEMORY


def is_remote(path: Path) -> bool:
    return _mount_of(path).kind not in (*_IN_MEMORY, *_LOCAL, "overlay")


def _is_local(path: Path) -> bool:
    """Not a network file system, and not a container's storage, whose hidden limit can end the container."""
    mount = _mount_of(path)
    return mount.kind in _LOCAL and _POD_SCRATCH not in mount.root


def folder_beside(path: Path, preferred: Path, name: str) -> Path:
    """A folder that `path` can be renamed into.

    If the preferred one is on another mount, it is a private one as far above `path` as we may write, where
    a script is least likely to come across it.
    """
    point = Path(mount_point(path.parent))
    if Path(mount_point(preferred)) == point:
        return preferred
    for above in reversed([each for each in path.parents if each.is_relative_to(point)]):
        with contextlib.suppress(OSError):
            (own := above / f".mulligan-{os.geteuid()}").mkdir(mode=0o700, exist_ok=True)
            status = own.lstat()
            is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
            if is_private and status.st_dev == path.parent.stat().st_dev:
                (own / name).mkdir(exist_ok=True)
                return own / name
    raise OSError(errno.EACCES, "no folder above it can be written", str(path))


def local_disk(or_any: bool = False) -> Path | None:
    """Where a scheduler puts a job's scratch files, or else the system's place for large ones.

    With `or_any`, a folder on any other kind of disk will do.
    """
    names = filter(None, (os.environ.get("TMPDIR"), "/var/tmp", "/tmp"))
    folders = [Path(name).resolve() for name in names if os.path.isdir(name) and os.access(name, os.W_OK)]
    others = [folder for folder in folders if or_any and not is_in_memory(folder)]
    return next(iter([*filter(_is_local, folders), *others]), None)


def is_own(path: Path) -> bool:
    """In a shared folder, another user can leave a file under the name that we look for."""
    try:
        if (owner := path.lstat().st_uid) == os.geteuid():
            return True
        # Some mounts show this user's files under another name, as NFS does root's.
        with tempfile.TemporaryFile(dir=path.parent) as file:
            return os.fstat(file.fileno()).st_uid == owner
    except OSError:
        return False


def check_trusted(status: os.stat_result, name: str = "it") -> None:
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise MulliganError(
            f"another user owns {name} or can write to it, and it holds code that would run as you"
        )


def sha256_of(path: Path, progress: Progress | None = None) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while data := file.read(1 << 20):
            digest.update(data)
            if progress:
                progress.advance(len(data))
    return digest.hexdigest()


def read_into(path: Path | str, offset: int, data: memoryview) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        while data:
            if not (count := os.preadv(descriptor, [data], offset)):
                raise OSError(errno.EIO, f"{path} is shorter than it was")
            data, offset = data[count:], offset + count
    finally:
        os.close(descriptor)


def create(path: Path) -> BinaryIO:
    """A new file that only this user can read."""
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def drop_cache(path: Path) -> None:
    """So that the file is next read from the disk."""
    with open(path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def lock(folder: Path) -> Iterator[None]:
    """Waits until no other process, on any node, holds the folder's lock."""
    with open(os.open(folder / ".mulligan-lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)) as file:
        with contextlib.suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
