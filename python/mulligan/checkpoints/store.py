"""The folder of a job's checkpoints. One gets its name only when it is whole, and loses it before it goes."""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from mulligan.checkpoints import stored
from mulligan.checkpoints.manifest import DEVICE, Manifest
from mulligan.checkpoints.stored import Checkpoint
from mulligan.errors import Damaged, MulliganError
from mulligan.host.progress import Progress

_NAME = re.compile(r"checkpoint-([0-9]{6,})(\.unfinished|\.expired)?")


@dataclass(frozen=True)
class Choice:
    checkpoint: Checkpoint
    passed_over: dict[Path, str]
    """Newer ones, and what is wrong with each."""


def number_of(path: Path) -> int:
    match = _NAME.fullmatch(path.name)
    assert match
    return int(match[1])


def name_of(number: int) -> str:
    return f"checkpoint-{number:06}"


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return [path for _, path in self._entries() if not path.suffix and stored.is_own(path)]

    def choose(
        self,
        jobs: Collection[str] = (),
        weights_only: bool = False,
        progress: Progress | None = None,
        at_most: int | None = None,
    ) -> Choice:
        """The newest whole one, of one of these jobs if any are named.

        `weights_only` skips those that have no ranks, and checks no more than an export reads.
        """
        passed_over = {}
        for number, path in reversed(self._entries()):
            if at_most is not None and number > at_most:
                continue
            try:
                if path.suffix == ".unfinished":
                    passed_over[path] = f"{path} was not written to the end"
                elif not path.suffix and not stored.is_own(path):
                    passed_over[path] = f"{path} belongs to another user; copy it if you trust it"
                elif not path.suffix and stored.is_of(path, jobs):
                    only = DEVICE if weights_only else None
                    if not weights_only or stored.read_manifest(path).ranks:
                        return Choice(stored.open_whole(path, only, progress), passed_over)
            except Damaged as error:
                passed_over[path] = str(error)
        if passed_over:
            raise Damaged(f"there is no whole checkpoint: {'; '.join(passed_over.values())}")
        what = "from while this job used a GPU" if weights_only else "of this job"
        raise MulliganError(f"there is no checkpoint {what} in {self.path}")

    def next_number(self) -> int:
        return max((number for number, _ in self._entries()), default=0) + 1

    @contextlib.contextmanager
    def writing(self, number: int | None = None) -> Iterator[Path]:
        """A folder to fill and then `commit`. Whatever is left of it afterwards is removed."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._lock():
            number = number or self.next_number()
            for _, path in self._entries():
                if path.suffix:
                    shutil.rmtree(path, ignore_errors=True)
            folder = self.path / f"{name_of(number)}.unfinished"
            folder.mkdir(mode=0o700)
            try:
                yield folder
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    def commit(self, folder: Path) -> Path:
        """Precondition: it is sealed."""
        final = folder.rename(folder.with_suffix(""))
        stored.sync(self.path)
        return final

    def expire(self, job: str, kept: int, damaged: Collection[int]) -> None:
        """Other jobs' checkpoints and damaged ones stay, uncounted. So does the last that has weights."""
        own, trained = [], None
        for path in self.checkpoints():
            with contextlib.suppress(MulliganError):
                if number_of(path) not in damaged and (manifest := stored.read_manifest(path)).job == job:
                    own.append(path)
                    trained = path if manifest.ranks else trained
        for path in set(own[:-kept]) - {trained}:
            with contextlib.suppress(OSError):
                shutil.rmtree(path.rename(path.with_suffix(".expired")))

    def _entries(self) -> list[tuple[int, Path]]:
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise MulliganError(f"cannot read {self.path}: {error.strerror}") from None
        return sorted((int(match[1]), self.path / name) for name in names if (match := _NAME.fullmatch(name)))

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        """Jobs that share the folder write in turn."""
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        with open(os.open(self.path / ".mulligan-lock", flags, 0o600)) as file:
            with contextlib.suppress(OSError):  # some cluster file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            yield


def part_store(path: Path, seat: int) -> Store:
    """In a job of several nodes, each has a folder of its own for its parts."""
    return Store(path / f"node-{seat}")


def part_shelves(path: Path, seat: int) -> list[Store]:
    """That seat's, and then all."""
    return [part_store(path, seat), *map(Store, sorted(path.glob("node-*")))]


def newest_part(path: Path, jobs: Collection[str], seat: int = 0) -> Manifest | None:
    """Of that seat's, or else of any. None if a job of one node has left a newer checkpoint there."""

    def newest(store: Store) -> Manifest | None:
        for folder in reversed(store.checkpoints()):
            with contextlib.suppress(Damaged):
                if stored.is_of(folder, jobs):
                    return stored.read_manifest(folder)
        return None

    part = next(filter(None, map(newest, part_shelves(path, seat))), None)
    single = part and newest(Store(path))
    return None if part and single and single.time > part.time else part


def choose_parts(path: Path, newest: Manifest, progress: Progress | None = None) -> list[Choice]:
    """For an export: the newest checkpoint of that part's job of which all parts are here, and whole."""
    assert newest.part
    at_most = None
    while True:
        shelves = (part_store(path, seat) for seat in range(newest.part.nodes))
        choices = [store.choose([newest.job], True, progress, at_most) for store in shelves]
        numbers = {number_of(each.checkpoint.path) for each in choices}
        if len({part.token for each in choices if (part := each.checkpoint.manifest.part)}) == 1:
            return choices
        at_most = min(numbers) - (len(numbers) == 1)
