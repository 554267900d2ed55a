"""One checkpoint's folder: sealing it, and opening it only if it is whole."""

import bisect
import hashlib
import json
import os
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from mulligan.checkpoints import codec
from mulligan.checkpoints.manifest import DEVICE, FORMAT, MANIFEST, SUMS, Manifest, SavedRank
from mulligan.errors import Damaged, MulliganError
from mulligan.host.progress import Progress


def is_own(checkpoint: Path) -> bool:
    """In a folder that others can write to, anyone can leave something with a checkpoint's name."""
    try:
        if (owner := checkpoint.lstat().st_uid) == os.geteuid():
            return True
        # Some mounts show this user's files under another name, as NFS does root's.
        with tempfile.TemporaryFile(dir=checkpoint.parent) as file:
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


def create(path: Path) -> BinaryIO:
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def seal(folder: Path, manifest: Manifest, progress: Progress | None = None) -> int:
    """Adds the manifest and the checksums, and returns the folder's bytes once they are all on the disk."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    sizes = {str(path.relative_to(folder)): path.stat().st_size for path in paths}
    with create(folder / MANIFEST) as file:
        file.write(json.dumps(codec.encode(replace(manifest, files=sizes))).encode())
    with create(folder / SUMS) as file:
        file.writelines(
            f"{sha256_of(folder / name, progress)}  {name}\n".encode() for name in (MANIFEST, *sizes)
        )
    for path in (*folder.rglob("*"), folder):
        sync(path)
    return sum(sizes.values())


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    def read(self, rank: SavedRank, address: int, size: int) -> bytearray:
        """Device memory, which may span extents."""
        data, index = bytearray(size), bisect.bisect(rank.memory, (address + 1,)) - 1
        done = 0
        with open(self.path / DEVICE, "rb", buffering=0) as file:
            for extent in rank.memory[max(index, 0) :]:
                start = address + done - extent.address
                if done == size or not 0 <= start < extent.bytes:
                    break
                part = memoryview(data)[done : done + extent.bytes - start]
                done += os.preadv(file.fileno(), [part], extent.offset + start)
        if done < size:
            raise MulliganError(f"{self.path} lacks rank {rank.rank}'s memory at {address + done:#x}")
        return data


def is_of(folder: Path, jobs: Collection[str]) -> bool:
    """One of these, if any are named. Jobs of later releases may share a folder, so any format will do."""
    return not jobs or _fields(folder)["job"] in jobs


def _fields(folder: Path) -> Any:
    _check(folder, MANIFEST, _sums(folder), None)
    return json.loads((folder / MANIFEST).read_bytes())


def read_manifest(folder: Path) -> Manifest:
    """Checks the manifest alone."""
    fields = _fields(folder)
    if fields["format"] > FORMAT:
        raise MulliganError(
            f"{folder} is in checkpoint format {fields['format']}, and this Mulligan reads up to {FORMAT};"
            " upgrade it"
        )
    return codec.decode(Manifest, fields)


def open_whole(folder: Path, only: str | None = None, progress: Progress | None = None) -> Checkpoint:
    """Checks every byte, or those of the manifest and of one file."""
    manifest, sums = read_manifest(folder), _sums(folder)
    sizes = {name: size for name, size in manifest.files.items() if only in (None, name)}
    if progress:
        progress.expect(sum(sizes.values()))
    for name, size in sizes.items():
        _check(folder, name, sums, size, progress)
    return Checkpoint(folder, manifest)


def _sums(folder: Path) -> dict[str, str]:
    try:
        lines = (folder / SUMS).read_text(errors="replace").splitlines()
    except OSError as error:
        raise Damaged(f"{folder / SUMS} cannot be read: {error.strerror}") from None
    return {line[66:]: line[:64] for line in lines}


def _check(
    folder: Path, name: str, sums: Mapping[str, str], size: int | None, progress: Progress | None = None
) -> None:
    path = folder / name
    if name not in sums:
        raise Damaged(f"{folder / SUMS} has lost its line for {name}")
    try:
        if size is not None and (found := path.stat().st_size) != size:
            raise Damaged(f"{path} has {found} bytes, and was written with {size}")
        if sha256_of(path, progress) != sums[name]:
            raise Damaged(f"{path} does not match its checksum in {SUMS}")
    except OSError as error:
        raise Damaged(f"{path} cannot be read: {error.strerror}") from None
