"""A checkpoint's tensors as a file of PyTorch's own."""

import functools
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from mulligan.checkpoints.export.assembly import RankTensors, assemble
from mulligan.checkpoints.store import Checkpoint
from mulligan.errors import MulliganError


def write(parts: Sequence[Checkpoint], rank: int | None, output: Path | None) -> tuple[Path, int, list[str]]:
    """Takes one part for each node. Returns the file, its step, and what the user should know of it."""
    checkpoint, everyone = parts[0], [(each, part) for part in parts for each in part.manifest.ranks]
    everyone.sort(key=lambda pair: pair[0].rank)
    ranks = [each for each, _ in everyone if rank in (None, each.rank)]
    if not ranks:
        known = ", ".join(str(each.rank) for each, _ in everyone)
        raise MulliganError(f"{checkpoint.path} has no rank {rank}; its ranks are {known}")
    if len({each.step for each in ranks}) > 1 or len({each.rank for each in ranks}) < len(ranks):
        steps = ", ".join(f"rank {each.rank} in step {each.step}" for each in ranks)
        raise MulliganError(f"{checkpoint.path} has {steps}; choose one with --rank")
    saved, holders = {}, {each.rank: part for each, part in everyone}
    for each in ranks:
        if each.tensors is None:
            raise MulliganError(f"cannot export rank {each.rank} of {checkpoint.path}: {each.no_tensors}")
        saved[each.rank] = RankTensors(each.tensors, functools.partial(holders[each.rank].read, each))
    step, contents = ranks[0].step, assemble(saved)
    path = output or Path(f"step-{step}.pt")
    _save({"step": step, **contents}, path)
    return path, step, contents.get("notes", [])


def _save(contents: object, path: Path) -> None:
    """A file that is there already stays until the new one is whole."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device
            with open(path, "wb") as file:
                torch.save(contents, file)
            return
        with tempfile.TemporaryDirectory(prefix=".mulligan-", dir=path.resolve().parent) as folder:
            with open(Path(folder, "export"), "wb") as file:
                torch.save(contents, file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, path.resolve())
    except (OSError, RuntimeError) as error:  # torch reports a short write in its own words
        cause = error if isinstance(error, OSError) else error.__context__
        raise MulliganError(f"cannot write {path}: {getattr(cause, 'strerror', error)}") from None
