"""The checkpoint store: a folder of numbered checkpoints, each a folder with a manifest and checksums.

A checkpoint is written under the suffix `.unfinished` and renamed once it is complete. It is renamed to
`.expired` before it is deleted. So a crash never leaves half a checkpoint under a plain name.

`BaseStore` does that for both modes. `Store` adds transparent mode's files, and `UserStore` user mode's.
"""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mulligan.checkpoints import codec, stripes
from mulligan.checkpoints.manifest import DEVICE, FORMAT, MANIFEST, SUMS, Manifest
from mulligan.errors import Damaged, MulliganError, say
from mulligan.host import disks, threads
from mulligan.host.progress import Progress


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest
    sums: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The SHA-256 of each file."""


@dataclass(frozen=True)
class Choice:
    checkpoint: Checkpoint
    passed_over: dict[Path, str]
    """Newer checkpoints, and what is wrong with each."""


def number_of(path: Path) -> int:
    return int(path.stem.rpartition("-")[2])


def name_of(number: int, prefix: str = "checkpoint") -> str:
    return f"{prefix}-{number:06}"


class BaseStore:
    def __init__(self, path: Path, prefix: str = "checkpoint") -> None:
        """Only the names with this prefix belong to the store."""
        self.path, self._prefix = path, prefix

    def checkpoints(self) -> list[Path]:
        """The complete ones that this user owns, oldest first."""
        return [path for path in self._entries() if not path.suffix and disks.is_own(path)]

    def next_number(self) -> int:
        return max(map(number_of, self._entries()), default=0) + 1

    def begin(self, number: int | None = None) -> Path:
        """A new folder to fill and then `commit`."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = self.path / f"{name_of(number or self.next_number(), self._prefix)}.unfinished"
        folder.mkdir(mode=0o700)
        return folder

    def commit(self, folder: Path) -> Path:
        """Returns its final path. Precondition: it has its manifest, and its files have been synced."""
        disks.sync(folder)
        final = folder.rename(folder.with_suffix(""))
        disks.sync(self.path)
        return final

    def remove(self, checkpoints: Iterable[Path]) -> None:
        for path in checkpoints:
            with contextlib.suppress(OSError):
                shutil.rmtree(path.rename(path.with_suffix(".expired")))

    def _remove_leftovers(self) -> None:
        for path in self._entries():
            if path.suffix:
                shutil.rmtree(path, ignore_errors=True)

    def _entries(self) -> list[Path]:
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise MulliganError(f"cannot read {self.path}: {error.strerror}") from None
        pattern = re.compile(re.escape(self._prefix) + r"-[0-9]{6,}(\.unfinished|\.expired)?")
        return sorted((self.path / name for name in sorted(names) if pattern.fullmatch(name)), key=number_of)


class Store(BaseStore):
    """Transparent mode's. Jobs that share the folder also share its numbers, so they write under a lock."""

    def choose(
        self,
        jobs: Collection[str] = (),
        weights_only: bool = False,
        progress: Progress | None = None,
        at_most: int | None = None,
    ) -> Choice:
        """The newest intact checkpoint. If jobs are named, it is of one of them.

        `weights_only` skips those that have no ranks, and verifies no more than an export reads. Without it,
        those that have no processes are skipped.
        """
        passed_over, device_only = {}, None
        for path in reversed(self._entries()):
            if at_most is not None and number_of(path) > at_most:
                continue
            try:
                if path.suffix == ".unfinished":
                    passed_over[path] = f"{path} was not written to the end"
                elif not path.suffix and not disks.is_own(path):
                    passed_over[path] = f"{path} belongs to another user; copy it if you trust it"
                elif not path.suffix and belongs_to(path, jobs):
                    only, manifest = DEVICE if weights_only else None, read_manifest(path)
                    if manifest.no_processes and not weights_only:
                        device_only, jobs = device_only or manifest, [manifest.job]  # and no earlier job's
                    elif manifest.ranks or not weights_only:
                        return Choice(open_verified(path, only, progress), passed_over)
            except Damaged as error:
                passed_over[path] = str(error)
        if device_only:
            raise MulliganError("; ".join([*passed_over.values(), not_resumable(device_only)]))
        if passed_over:
            raise Damaged(f"there is no intact checkpoint: {'; '.join(passed_over.values())}")
        what = "from while this job used a GPU" if weights_only else "of this job"
        raise MulliganError(f"there is no checkpoint {what} in {self.path}")

    def manifests(
        self, jobs: Collection[str] = (), at_most: int | None = None
    ) -> Iterator[tuple[Path, Manifest]]:
        """The newest first, with no other file verified. If jobs are named, only theirs."""
        for path in reversed(self.checkpoints()):
            with contextlib.suppress(Damaged):
                if (at_most is None or number_of(path) <= at_most) and belongs_to(path, jobs):
                    yield path, read_manifest(path)

    def newest(self, jobs: Collection[str] = (), at_most: int | None = None) -> Manifest | None:
        return next((manifest for _, manifest in self.manifests(jobs, at_most)), None)

    def with_processes(self, jobs: Collection[str] = (), at_most: int | None = None) -> Iterator[Path]:
        return (path for path, manifest in self.manifests(jobs, at_most) if not manifest.no_processes)

    @contextlib.contextmanager
    def writing(self, number: int | None = None) -> Iterator[Path]:
        """`begin`, under the lock. The folder is removed unless the block commits it."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with disks.lock(self.path):
            number = number or self.next_number()
            self._remove_leftovers()
            folder = self.begin(number)
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    def expire(self, job: str, kept: int, damaged: Collection[int]) -> None:
        """Keeps the job's newest `kept`, its last with weights and its last with processes.

        Damaged ones stay, and do not count.
        """
        own, trained, whole = [], None, None
        for path in self.checkpoints():
            with contextlib.suppress(MulliganError):
                if number_of(path) not in damaged and (manifest := read_manifest(path)).job == job:
                    own.append(path)
                    trained = trained if all(each.is_helper for each in manifest.ranks) else path
                    whole = whole if manifest.no_processes else path
        self.remove(set(own[:-kept]) - {trained, whole})


def not_resumable(newest: Manifest) -> str:
    return (
        f"the checkpoint of step {newest.step} has the state of the GPUs, but no processes to resume"
        f" ({newest.no_processes}); take its weights out with `mulligan export`"
    )


def part_store(path: Path, node_rank: int) -> Store:
    """In a job of several nodes, each has a folder of its own for its parts."""
    return Store(path / f"node-{node_rank}")


def part_stores(path: Path, node_rank: int) -> list[Store]:
    """That node's store first, and then those of all nodes."""
    return [part_store(path, node_rank), *map(Store, sorted(path.glob("node-*")))]


def newest_part(path: Path, jobs: Collection[str], node_rank: int = 0) -> Manifest | None:
    """That node's if it has one, or else any node's. None if a job of one node has a newer checkpoint."""
    part = next(filter(None, (store.newest(jobs) for store in part_stores(path, node_rank))), None)
    single = part and Store(path).newest(jobs)
    return None if part and single and single.time > part.time else part


def choose_parts(path: Path, newest: Manifest, progress: Progress | None = None) -> list[Choice]:
    """For an export: the job's newest checkpoint whose parts are all here and intact."""
    assert newest.part
    at_most, stores = None, [part_store(path, node_rank) for node_rank in range(newest.part.nodes)]
    while True:
        found = filter(None, (store.newest([newest.job], at_most) for store in stores))
        part = max(found, key=lambda manifest: manifest.time, default=newest).part
        assert part
        present = (store for node_rank, store in enumerate(stores) if node_rank not in part.lost)
        choices = [store.choose([newest.job], True, progress, at_most) for store in present]
        parts = [each.checkpoint for each in choices]
        numbers = {number_of(each.path) for each in parts}
        marks = {(its.token, its.lost) for each in parts if (its := each.manifest.part)}
        if [lost for _, lost in marks] == [part.lost]:
            return choices
        at_most = min(numbers) - (len(numbers) == 1 and len(marks) > 1)


def write_manifest(folder: Path, manifest: Manifest, known: Mapping[str, str] | None = None) -> int:
    """Adds the manifest and the checksums, syncs every file, and returns the checkpoint's size.

    `known` has the checksums of files that are synced already, and need not be read again.
    """
    known = known or {}
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    sizes = {str(path.relative_to(folder)): path.stat().st_size for path in paths}
    with disks.create(folder / MANIFEST) as file:
        file.write(codec.dumps(replace(manifest, files=sizes)).encode())
    with disks.create(folder / SUMS) as file:
        for name in (MANIFEST, *sizes):
            file.write(f"{known.get(name) or disks.sha256_of(folder / name)}  {name}\n".encode())
    threads.in_parallel(
        disks.sync, [path for path in folder.rglob("*") if str(path.relative_to(folder)) not in known]
    )
    return sum(sizes.values())


def belongs_to(folder: Path, jobs: Collection[str]) -> bool:
    """True if no job is named. Jobs of later releases may share the store, so this accepts any format."""
    return not jobs or _manifest_fields(folder)["job"] in jobs


def read_manifest(folder: Path) -> Manifest:
    """Verifies only the manifest."""
    fields = _manifest_fields(folder)
    check_format(folder, fields.get("format"), FORMAT)
    return codec.decode(Manifest, fields, folder / MANIFEST)


def open_verified(folder: Path, only: str | None = None, progress: Progress | None = None) -> Checkpoint:
    """Verifies every file, or with `only`, the manifest and the files whose paths begin so.

    A damaged stripe is rebuilt.
    """
    manifest = read_manifest(folder)
    sizes = {name: size for name, size in manifest.files.items() if name.startswith(only or "")}
    if progress:
        progress.expect(sum(sizes.values()))
    sums = _read_sums(folder, manifest.files)

    def find_damage(name: str) -> str:
        try:
            verify(folder / name, sizes[name], sums[name], SUMS, progress)
        except Damaged as error:
            if not stripes.others_of(name):
                raise
            return str(error)
        return ""

    found = zip(sizes, threads.in_parallel(find_damage, list(sizes)), strict=True)
    damage = {name: problem for name, problem in found if problem}
    for name, problem in damage.items():
        if also := next(filter(None, map(damage.get, stripes.others_of(name))), None):
            raise Damaged(f"{problem}, and {also}")
    checkpoint = Checkpoint(folder, manifest, sums)
    for name, problem in damage.items():
        _rebuild(checkpoint, name, problem)
    return checkpoint


def _rebuild(checkpoint: Checkpoint, name: str, problem: str) -> None:
    """As a new file, so other checkpoints keep the old one until they are read."""
    path, size = checkpoint.path / name, checkpoint.manifest.files[name]
    new = path.with_name(f"rebuilt-{os.urandom(8).hex()}")
    try:
        with disks.create(new) as file:
            others = [checkpoint.path / each for each in stripes.others_of(name)]
            file.writelines(stripes.rebuilt(others, size))
        disks.sync(new)
        if disks.sha256_of(new) != checkpoint.sums[name]:
            raise Damaged(problem)
        new.replace(path)
    except OSError as error:
        raise Damaged(
            f"{problem}, and cannot be rebuilt there ({error.strerror}); make room, or copy the checkpoint to"
            " a disk that you can write to"
        ) from None
    finally:
        with contextlib.suppress(OSError):
            new.unlink()
    say(f"{problem}; it has been rebuilt from parity")


def check_format(folder: Path, found: object, newest: int) -> None:
    if isinstance(found, int) and found > newest:
        raise MulliganError(
            f"{folder} is in checkpoint format {found}, and this Mulligan reads up to {newest}; upgrade it"
        )


def verify(
    path: Path, size: int | None, sha256: str, listed_in: str, progress: Progress | None = None
) -> None:
    try:
        if size is not None and (found := path.stat().st_size) != size:
            raise Damaged(f"{path} has {found} bytes, and was written with {size}")
        if disks.sha256_of(path, progress) != sha256:
            raise Damaged(f"{path} does not match its checksum in {listed_in}")
    except OSError as error:
        raise Damaged(f"{path} cannot be read: {error.strerror}") from None


def _manifest_fields(folder: Path) -> Any:
    verify(folder / MANIFEST, None, _read_sums(folder, [MANIFEST])[MANIFEST], SUMS)
    return json.loads((folder / MANIFEST).read_bytes())


def _read_sums(folder: Path, needed: Iterable[str]) -> dict[str, str]:
    try:
        lines = (folder / SUMS).read_text(errors="replace").splitlines()
    except OSError as error:
        raise Damaged(f"{folder / SUMS} cannot be read: {error.strerror}") from None
    sums = {line[66:]: line[:64] for line in lines}
    for name in needed:
        if name not in sums:
            raise Damaged(f"{folder / SUMS} has no line for {name}")
    return sums
