"""What goes into a checkpoint besides the processes: noted at one instant, and written out afterwards."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mulligan.agent.node import Node
from mulligan.agent.trainer import Trainer
from mulligan.checkpoints import builds, codec, device_state
from mulligan.checkpoints.device_state import Piece
from mulligan.checkpoints.manifest import DEVICE, Extent, Input, Manifest, Member, SavedRank, SavedTrainer
from mulligan.errors import MulliganError
from mulligan.export.description import describe
from mulligan.points import Holdings, Point, is_consistent
from mulligan.pool import NO_FILE, Pool
from mulligan.progress import Progress
from mulligan.settings import Settings


class Exited(MulliganError):
    """A trainer has gone, and took its part of the job with it."""


@dataclass(frozen=True)
class _Part:
    rank: SavedRank
    trainer: SavedTrainer
    snapshot: list[Piece]
    private: list[Piece]
    weights: list[Piece]


def _descriptors(trainer: Trainer) -> tuple[int, ...]:
    numbers = {}
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{trainer.pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                status = link.stat()
                numbers[status.st_dev, status.st_ino] = int(link.name)
    try:
        return tuple(numbers[each.st_dev, each.st_ino] for each in map(os.fstat, trainer.shared_files))
    except KeyError:
        raise Exited(f"rank {trainer.rank} has exited") from None


def _extents(*points: Point | None) -> tuple[Extent, ...]:
    pairs = (pair for point in points if point for pair in zip(point.saved, point.places, strict=True))
    return tuple(sorted(Extent(*block, offset) for block, offset in pairs))


class Capture:
    """Made while the node is paused. It keeps the snapshots that it refers to until `release` is closed.

    Ranks in `weights` are frozen at their just-in-time point. All others are saved as a snapshot and a log.
    """

    def __init__(
        self,
        node: Node,
        weights: Mapping[Trainer, Sequence[Piece]],
        steps_done: int,
        release: contextlib.ExitStack,
    ) -> None:
        self._node, self._release = node, release
        self._pools: dict[Pool, Pool] = {}
        self.trainers = sorted(node.trainers.values(), key=lambda trainer: trainer.rank)
        self._check(weights)
        self._parts = [self._note(trainer, weights.get(trainer)) for trainer in self.trainers]
        self._versions, self._builds = builds.identify(trainer.pid for trainer in self.trainers)
        self.inputs: dict[str, Input] = {}
        """For the caller to fill in, once the processes are frozen."""
        self.step = min((part.rank.step for part in self._parts), default=steps_done)

    def write(
        self, folder: Path, settings: Settings, reason: str, retired: Sequence[str], progress: Progress
    ) -> Manifest:
        """On another thread."""
        pieces = (piece for part in self._parts for piece in (*part.snapshot, *part.private, *part.weights))
        progress.expect(sum(piece.block.bytes for piece in pieces))
        with contextlib.closing(device_state.Writer(folder / DEVICE, progress)) as writer:
            written = [self._write(part, writer) for part in self._parts]
        return Manifest(
            job=settings.job,
            step=self.step,
            time=time.time(),
            reason=reason,
            versions=self._versions,
            ranks=tuple(rank for rank, _ in written),
            builds=self._builds,
            settings=codec.encode(replace(settings, faults=())),
            trainers=tuple(codec.encode(trainer) for _, trainer in written),
            retired=tuple(retired),
            inputs=self.inputs,
        )

    def _check(self, weights: Mapping[Trainer, Sequence[Piece]]) -> None:
        counts = []
        for trainer in self.trainers:
            protection, snapshot = trainer.protection, self._node.gates.holdings[trainer.number].snapshot
            if protection.unreplayable:
                raise MulliganError(f"on rank {trainer.rank}, {protection.unreplayable}")
            if trainer not in weights:
                if snapshot is None:
                    why = protection.no_snapshot or "it has not come to a place for one"
                    raise MulliganError(f"rank {trainer.rank} has no snapshot: {why}")
                counts.append(snapshot.objects.counts)
        if not is_consistent(counts):
            raise MulliganError("the ranks have no snapshot in common")

    def _pieces(self, pieces: Sequence[Piece]) -> list[Piece]:
        for source in {piece.source for piece in pieces} - self._pools.keys():
            self._pools[source] = device_state.borrow(source, self._release)
        return [piece._replace(source=self._pools[piece.source]) for piece in pieces]

    def _note(self, trainer: Trainer, weights: Sequence[Piece] | None) -> _Part:
        held, shared, protection = (
            self._node.gates.holdings[trainer.number],
            trainer.shared,
            trainer.protection,
        )
        if weights is None:
            held = Holdings(held.snapshot)
        snapshot = private = []
        if held.snapshot:
            trainer.lent.append(held.snapshot)
            self._release.callback(trainer.lent.remove, held.snapshot)
            snapshot = device_state.pieces_of(held.snapshot, trainer.pool)
        if held.point:
            private = device_state.pieces_of(
                held.point, Pool(trainer.private_stores[held.point.store], NO_FILE)
            )
        newest = held.point or held.snapshot
        assert newest
        try:
            rank = SavedRank(
                trainer.rank, newest.step, (), describe(newest.tensors, trainer.channel, newest.position)
            )
        except MulliganError as error:
            rank = SavedRank(trainer.rank, newest.step, (), None, protection.no_snapshot or str(error))
        saved = SavedTrainer(
            pid=trainer.pid,
            descriptors=_descriptors(trainer),
            arena=shared.arena,
            device=shared.first_device,
            environment=dict(trainer.environment),
            gpus=tuple(trainer.gpus),
            models={gpu: self._node.gpus.model(gpu) for gpu in trainer.gpus_in_use},
            is_named=trainer.is_named,
            world_size=trainer.world_size,
            communicators={slot: Member(j.name, j.rank, j.size) for slot, j in trainer.communicators.items()},
            barred=protection.barred,
            validated=protection.validated,
            next_validation=protection.next_validation,
            holdings=held,
            weights=None,
        )
        return _Part(rank, saved, self._pieces(snapshot), self._pieces(private), self._pieces(weights or ()))

    @staticmethod
    def _write(part: _Part, writer: device_state.Writer) -> tuple[SavedRank, SavedTrainer]:
        held, weights = part.trainer.holdings, None
        if held.snapshot:
            held = replace(held, snapshot=writer.add(held.snapshot, part.snapshot))
        if held.point:
            weights = writer.add(Point(held.point.position, objects=held.point.objects), part.weights)
            held = replace(held, point=writer.add(held.point, part.private))
        memory = _extents(held.point, weights) if held.point else _extents(held.snapshot)
        return replace(part.rank, memory=memory), replace(part.trainer, holdings=held, weights=weights)
