"""User mode's layout in the checkpoint store: each rank's replicated and private state at one step."""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mulligan.checkpoints import codec
from mulligan.checkpoints.manifest import MANIFEST
from mulligan.checkpoints.store import BaseStore, check_format, verify
from mulligan.errors import Damaged, MulliganError
from mulligan.host import disks
from mulligan.user.agent.planner import RankState
from mulligan.user.messages import File

FORMAT = 1
_NAME = re.compile(r"checkpoint-user-([0-9a-f]+)-[0-9]{6,}")


@dataclass(frozen=True)
class Entry:
    bytes: int
    sha256: str


@dataclass(frozen=True)
class UserManifest:
    step: int
    checksums: tuple[str, ...]
    """Of each rank's replicated state."""
    files: Mapping[str, Entry]
    settings: Any
    working_folder: Path


@dataclass(frozen=True)
class UserCheckpoint:
    path: Path
    manifest: UserManifest
    files: tuple[tuple[File, File], ...]
    """For each rank, its own or a replica's replicated state, and its private state."""

    @property
    def borrowers(self) -> list[int]:
        return [rank for rank, (file, _) in enumerate(self.files) if file.path.name != replicated_name(rank)]


def replicated_name(rank: int) -> str:
    return f"replicated.{rank}"


def newest_job(folder: Path, among: Collection[str] = ()) -> str | None:
    """The job of the folder's newest checkpoint, unless transparent mode wrote that."""
    complete = [path for path in folder.glob("checkpoint-*") if not path.suffix and disks.is_own(path)]
    for path in sorted(complete, key=lambda path: path.stat().st_mtime_ns, reverse=True):
        if not (match := _NAME.fullmatch(path.name)):
            return None
        if not among or match[1] in among:
            return match[1]
    return None


class UserStore(BaseStore):
    """One job's. Its names contain the job's, so jobs can share the folder without a lock."""

    def __init__(self, path: Path, job: str) -> None:
        super().__init__(path, f"checkpoint-user-{job}")
        self.damaged: dict[Path, str] = {}

    def finish(
        self, folder: Path, step: int, states: Mapping[int, RankState], saved: Collection[File], settings: Any
    ) -> tuple[Path, int]:
        """Adds the private state and the manifest, and commits. Returns the final path and the size."""
        entries = {file.path.name: Entry(file.bytes, file.sha256) for file in saved}
        for path in folder.iterdir():
            if path.name not in entries:
                path.unlink()
        for rank, state in states.items():
            _write(folder / f"private.{rank}", state.private)
            entries[f"private.{rank}"] = Entry(len(state.private), hashlib.sha256(state.private).hexdigest())
        checksums = tuple(states[rank].checksum for rank in range(len(states)))
        contents = codec.encode(UserManifest(step, checksums, entries, settings, Path.cwd()))
        envelope = {"format": FORMAT, "sha256": _sha256(contents), "contents": contents}
        _write(folder / MANIFEST, json.dumps(envelope, indent=1).encode())
        return self.commit(folder), sum(entry.bytes for entry in entries.values())

    def expire(self, kept: int) -> None:
        """Also removes unfinished checkpoints. Damaged ones stay, and do not count."""
        with contextlib.suppress(MulliganError):  # the folder cannot be read, so the save has failed too
            self.remove(self._candidates()[kept:])
            self._remove_leftovers()

    def choose(self) -> UserCheckpoint | None:
        """The newest that has intact files for every rank. Newer ones are added to `damaged`."""
        for path in self._candidates():
            try:
                return _open(path)
            except Damaged as error:
                self.damaged[path] = str(error)
        return None

    def _candidates(self) -> list[Path]:
        """Newest first."""
        return [path for path in reversed(self.checkpoints()) if path not in self.damaged]


def _open(folder: Path) -> UserCheckpoint:
    manifest = _read_manifest(folder / MANIFEST)

    @functools.cache
    def problem_with(name: str) -> str | None:
        try:
            verify(folder / name, manifest.files[name].bytes, manifest.files[name].sha256, MANIFEST)
        except Damaged as error:
            return str(error)
        return None

    def first_intact(*names: str) -> File:
        for name in names:
            if not problem_with(name):
                return File(folder / name, manifest.files[name].bytes, manifest.files[name].sha256)
        raise Damaged("; ".join(filter(None, map(problem_with, names))))

    files = []
    for rank, checksum in enumerate(manifest.checksums):
        replicas = [other for other, theirs in enumerate(manifest.checksums) if theirs == checksum]
        names = map(replicated_name, sorted(replicas, key=rank.__ne__))  # its own first
        replicated = first_intact(*(name for name in names if name in manifest.files))
        files.append((replicated, first_intact(f"private.{rank}")))
    return UserCheckpoint(folder, manifest, tuple(files))


def _read_manifest(path: Path) -> UserManifest:
    try:
        envelope = json.loads(path.read_bytes())
        check_format(path.parent, envelope["format"], FORMAT)
        if envelope["sha256"] != _sha256(envelope["contents"]):
            raise Damaged(f"{path} does not match its checksum")
    except OSError as error:
        raise Damaged(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise Damaged(f"{path} is not a manifest") from None
    return codec.decode(UserManifest, envelope["contents"], path)


def _sha256(contents: object) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()


def _write(path: Path, data: bytes) -> None:
    with disks.create(path) as file:
        file.write(data)
    disks.sync(path)
