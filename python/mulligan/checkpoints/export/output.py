"""Puts an export on the disk. What is there already is replaced only once the new one is complete."""

import contextlib
import functools
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from mulligan.checkpoints.export import Format, safetensors_file, torch_file
from mulligan.errors import MulliganError
from mulligan.host import disks

SUFFIXES = {Format.TORCH: ".pt", Format.SAFETENSORS: ".safetensors", Format.DCP: ".dcp"}
_DCP_FILE = re.compile(r"\.metadata|__\d+_\d+\.distcp")

Writer = Callable[[BinaryIO], None]


def save(contents: dict[str, Any], path: Path, kind: Format, may_replace: bool = True) -> list[str]:
    """Returns notes for the user."""
    try:
        if kind == Format.SAFETENSORS:
            return _save_safetensors(contents, path, may_replace)
        if kind == Format.DCP:
            return _save_dcp(contents, path, may_replace)
        return _save_files({path: functools.partial(torch_file.write, contents)}, may_replace)
    except (OSError, RuntimeError) as error:
        cause: BaseException = error
        while isinstance(cause, RuntimeError) and cause.__context__:  # torch words a short write its own way
            cause = cause.__context__
        if not isinstance(cause, Exception):  # a signal
            raise cause from None
        raise MulliganError(f"cannot write {path}: {getattr(cause, 'strerror', None) or error}") from None


def _is_stream(path: Path) -> bool:
    """A pipe or a device."""
    return path.exists() and not path.is_file() and not path.is_dir()


def _save_safetensors(contents: dict[str, Any], path: Path, may_replace: bool) -> list[str]:
    if "model" not in contents:
        raise MulliganError(
            "the ranks' models do not make one, so there is no one file of weights;"
            " choose a rank with --rank, or another --format"
        )
    weights: Writer = functools.partial(safetensors_file.write, contents["model"], contents["step"])
    if _is_stream(path):
        _save_files({path: weights}, may_replace)
        return [f"Only the model is written, because {path} is not a file."]
    beside = path.with_name(f"{path.name}.pt")
    rest = {key: value for key, value in contents.items() if key != "model"}
    notes = _save_files({path: weights, beside: functools.partial(torch_file.write, rest)}, may_replace)
    return [*notes, f"The optimizer and all else but the model are in {beside}, for torch.load."]


@contextlib.contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=".mulligan-", dir=path.parent) as folder:
        yield Path(folder, "export")
    with contextlib.suppress(OSError):  # a folder may be writable and not readable
        disks.sync(path.parent)


def _move_aside(paths: Collection[Path]) -> list[str]:
    """A name that the user has not chosen may be that of another job's weights, or another rank's."""
    taken = list(filter(os.path.lexists, paths))
    choices = (
        {path: path.with_name(path.name.replace(".", f".{number}.", 1)) for path in taken}
        for number in itertools.count(1)
    )
    names = next(each for each in choices if not any(map(os.path.lexists, each.values())))
    return [f"The earlier {path} is now {path.rename(name)}." for path, name in names.items()]


def _save_files(writers: dict[Path, Writer], may_replace: bool) -> list[str]:
    if folder := next(filter(Path.is_dir, writers), None):
        raise MulliganError(f"cannot write {folder}: it is a folder; name a file with --output")
    with contextlib.ExitStack() as stack:
        written = {}
        for path, write in writers.items():
            target = path.resolve() if may_replace else path
            new = path if _is_stream(path) else stack.enter_context(_scratch_beside(target))
            with open(new, "wb") as file:
                write(file)
            if new != path:
                disks.sync(new)
                written[new] = target
        notes = [] if may_replace else _move_aside(written.values())
        for new, path in written.items():
            os.replace(new, path)
        return notes


def _save_dcp(contents: dict[str, Any], path: Path, may_replace: bool) -> list[str]:
    from mulligan.checkpoints.export import dcp_folder  # slow to import

    path = path.resolve() if may_replace else path
    if path.exists() and not (path.is_dir() and all(map(_DCP_FILE.fullmatch, os.listdir(path)))):
        raise MulliganError(
            f"cannot write {path}: it exists, and is not a folder with only a distributed checkpoint in it;"
            " name another with --output"
        )
    with _scratch_beside(path) as new:
        dcp_folder.write(contents, new)
        disks.sync(new)
        notes = [] if may_replace else _move_aside([path])
        # No call replaces a folder on every file system. If we are killed in between, the old one is here.
        old = path.with_name(f"{path.name}{new.parent.name}")
        try:
            with contextlib.suppress(FileNotFoundError):
                path.rename(old)
            new.rename(path)
        finally:
            if old.exists() and new.exists():
                old.rename(path)
        shutil.rmtree(old, ignore_errors=True)
        return notes
