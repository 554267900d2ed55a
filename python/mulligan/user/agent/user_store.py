"""User mode's checkpoints on disk. One gets its name only when every rank's state at one step is in it."""

import contextlib
import hashlib
import json
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mulligan.checkpoints import codec, stored
from mulligan.errors import Damaged, MulliganError
from mulligan.user.agent.planner import RankState
from mulligan.user.messages import File

FORMAT = 1
MANIFEST = "manifest.json"
_PREFIX = "checkpoint-user-"
_NAME = re.compile(_PREFIX + r"([0-9a-f]+)-([0-9]{6,})(\.unfinished|\.expired)?")


@dataclass(frozen=True)
class Entry:
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    step: int
    checksums: tuple[str, ...]
    """Of each rank's replicated state."""
    files: Mapping[str, Entry]
    settings: Any
    working_folder: Path


@dataclass(frozen=True)
class Choice:
    path: Path
    manifest: Manifest
    files: tuple[tuple[File, File], ...]
    """For each rank, its own or a replica's replicated state, and its private state."""

    @property
    def borrowers(self) -> list[int]:
        return [rank for rank, (file, _) in enumerate(self.files) if file.path.name != replicated_name(rank)]


def replicated_name(rank: int) -> str:
    return f"replicated.{rank}"


def newest_job(folder: Path, among: Collection[str] = ()) -> str | None:
    """The job of the folder's newest checkpoint, unless transparent mode wrote that."""
    whole = [path for path in folder.glob("checkpoint-*") if not path.suffix and stored.is_own(path)]
    for path in sorted(whole, key=lambda path: path.stat().st_mtime_ns, reverse=True):
        if not (match := _NAME.fullmatch(path.name)):
            return None
        if not among or match[1] in among:
            return match[1]
    return None


class UserStore:
    """One job's. Others may share the folder."""

    def __init__(self, folder: Path, job: str) -> None:
        self._folder, self._job = folder, job
        self.damaged: dict[Path, str] = {}

    def begin(self) -> Path:
        """A folder for the ranks to write in."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        number = max((number for number, _ in self._entries()), default=0) + 1
        folder = self._folder / f"{_PREFIX}{self._job}-{number:06}.unfinished"
        folder.mkdir(mode=0o700)
        return folder

    def commit(
        self, folder: Path, step: int, states: Mapping[int, RankState], saved: Collection[File], settings: Any
    ) -> tuple[Path, int]:
        """Adds the private state and the manifest. Returns the final path, and the bytes in it."""
        entries = {file.path.name: Entry(file.bytes, file.sha256) for file in saved}
        for path in folder.iterdir():
            if path.name not in entries:
                path.unlink()
        for rank, state in states.items():
            _write(folder / f"private.{rank}", state.private)
            entries[f"private.{rank}"] = Entry(len(state.private), hashlib.sha256(state.private).hexdigest())
        checksums = tuple(states[rank].checksum for rank in range(len(states)))
        contents = codec.encode(Manifest(step, checksums, entries, settings, Path.cwd()))
        sealed = {"format": FORMAT, "sha256": _digest(contents), "contents": contents}
        _write(folder / MANIFEST, json.dumps(sealed, indent=1).encode())
        stored.sync(folder)
        final = folder.rename(folder.with_suffix(""))
        stored.sync(self._folder)
        return final, sum(entry.bytes for entry in entries.values())

    def expire(self, kept: int) -> None:
        """Also removes what was never finished. Damaged checkpoints stay, uncounted."""
        for path in list(self._candidates())[kept:]:
            with contextlib.suppress(OSError):
                path.rename(path.with_suffix(".expired"))
        for _, path in self._entries():
            if path.suffix:
                shutil.rmtree(path, ignore_errors=True)

    def choose(self) -> Choice | None:
        """The newest that has sound files for every rank. Newer ones are added to `damaged`."""
        for path in self._candidates():
            try:
                return _open(path)
            except Damaged as error:
                self.damaged[path] = str(error)
        return None

    def _candidates(self) -> Iterator[Path]:
        """Newest first."""
        whole = (path for _, path in self._entries()[::-1] if not path.suffix and path not in self.damaged)
        return filter(stored.is_own, whole)

    def _entries(self) -> list[tuple[int, Path]]:
        paths = self._folder.glob(f"{_PREFIX}{self._job}-*")
        return sorted((int(match[2]), path) for path in paths if (match := _NAME.fullmatch(path.name)))


def _open(folder: Path) -> Choice:
    manifest = _read_manifest(folder / MANIFEST)
    problems: dict[str, str | None] = {}

    def first_sound(*names: str) -> File:
        for name in names:
            file = File(folder / name, manifest.files[name].bytes, manifest.files[name].sha256)
            if name not in problems:
                problems[name] = _problem_with(file)
            if problems[name] is None:
                return file
        raise Damaged("; ".join(str(problems[name]) for name in names))

    files = []
    for rank, checksum in enumerate(manifest.checksums):
        replicas = [other for other, theirs in enumerate(manifest.checksums) if theirs == checksum]
        names = map(replicated_name, sorted(replicas, key=rank.__ne__))
        files.append(
            (first_sound(*filter(manifest.files.__contains__, names)), first_sound(f"private.{rank}"))
        )
    return Choice(folder, manifest, tuple(files))


def _read_manifest(path: Path) -> Manifest:
    try:
        sealed = json.loads(path.read_bytes())
        if sealed["format"] > FORMAT:
            raise MulliganError(
                f"{path.parent} is in format {sealed['format']}, and this Mulligan reads up to {FORMAT};"
                " upgrade it"
            )
        if sealed["sha256"] != _digest(sealed["contents"]):
            raise Damaged(f"{path} does not match its checksum")
    except OSError as error:
        raise Damaged(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{path} is not a manifest") from None
    return codec.decode(Manifest, sealed["contents"])


def _problem_with(file: File) -> str | None:
    try:
        if (found := file.path.stat().st_size) != file.bytes:
            return f"{file.path} has {found} bytes, and was written with {file.bytes}"
        return (
            None if stored.sha256_of(file.path) == file.sha256 else f"{file.path} does not match its checksum"
        )
    except OSError as error:
        return f"{file.path} cannot be read: {error.strerror}"


def _digest(contents: object) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


def _write(path: Path, data: bytes) -> None:
    with stored.create(path) as file:
        file.write(data)
    stored.sync(path)
