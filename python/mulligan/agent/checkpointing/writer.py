"""What a checkpoint holds besides the processes: captured during the pause, and written afterwards."""

import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mulligan.agent.supervisor import Supervisor
from mulligan.agent.trainer import LocalTrainer
from mulligan.checkpoints import builds, codec, device_state
from mulligan.checkpoints.device_state import Piece
from mulligan.checkpoints.export.description import describe_newest
from mulligan.checkpoints.manifest import (
    DEVICE,
    CommunicatorRank,
    Extent,
    Input,
    Manifest,
    SavedRank,
    SavedTrainer,
)
from mulligan.errors import CriuError, MulliganError
from mulligan.host.progress import Progress
from mulligan.job.settings import Settings
from mulligan.protocol import orders
from mulligan.protocol.points import Point
from mulligan.protocol.pool import NO_FILE, Pool


@dataclass(frozen=True)
class _Part:
    rank: SavedRank
    trainer: SavedTrainer
    snapshot: list[Piece]
    private: list[Piece]
    weights: list[Piece]
    is_point_exported: bool


def _descriptors(trainer: LocalTrainer) -> tuple[int, ...]:
    numbers = {}
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{trainer.pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                status = link.stat()
                numbers[status.st_dev, status.st_ino] = int(link.name)
    try:
        return tuple(numbers[each.st_dev, each.st_ino] for each in map(os.fstat, trainer.shared_files))
    except KeyError:
        raise orders.Exited(f"rank {trainer.rank} has exited") from None


def _extents(*points: Point | None) -> tuple[Extent, ...]:
    pairs = (pair for point in points if point for pair in zip(point.saved, point.places, strict=True))
    return tuple(sorted(Extent(*block, offset) for block, offset in pairs))


class Capture:
    """Made while the node is paused. It keeps the snapshots that it refers to until `release` is closed."""

    def __init__(self, supervisor: Supervisor, order: orders.Capture, release: contextlib.ExitStack) -> None:
        self._supervisor, self._release, self.step = supervisor, release, order.step
        self._pools: dict[Pool, Pool] = {}
        self.trainers = sorted(supervisor.trainers.values(), key=lambda trainer: trainer.rank)
        if supervisor.trainers.keys() != order.states.keys():
            raise CriuError("a process is just beginning or ceasing to use a GPU")
        self._parts = [
            self._note(each, order.states[each.number], order.weights.get(each.number, ()))
            for each in self.trainers
        ]
        self._retired = supervisor.gpus.retired_uuids()
        self._versions, self._builds = builds.identify(trainer.pid for trainer in self.trainers)
        self.inputs: dict[str, Input] = {}
        """For the caller to fill in, once the processes are frozen."""

    def write(self, folder: Path, settings: Settings, reason: str, progress: Progress) -> Manifest:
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
            retired=tuple(self._retired),
            inputs=self.inputs,
            build=builds.pack(folder),
        )

    def _pieces(self, pieces: Sequence[Piece]) -> list[Piece]:
        for source in {piece.source for piece in pieces} - self._pools.keys():
            self._pools[source] = device_state.borrow(source, self._release)
        return [piece._replace(source=self._pools[piece.source]) for piece in pieces]

    def _note(
        self, trainer: LocalTrainer, state: orders.PersistedRankState, shares: Sequence[orders.Share]
    ) -> _Part:
        held, shared, holders = state.holdings, trainer.shared, self._supervisor.trainers
        weights = [Piece(each.block, each.checksum, holders[each.holder].pool, each.place) for each in shares]
        snapshot = private = []
        if held.snapshot:
            trainer.lent.append(held.snapshot)
            self._release.callback(trainer.lent.remove, held.snapshot)
            snapshot = device_state.pieces_of(held.snapshot, trainer.pool)
        if held.point:
            private = device_state.pieces_of(
                held.point, Pool(trainer.private_stores[held.point.store], NO_FILE)
            )
        points = [point for point in (held.point, held.snapshot) if point]
        try:
            exported, tensors = describe_newest(points, trainer.channel)
            rank = SavedRank(trainer.rank, exported.iteration.number, (), tensors)
        except MulliganError as error:
            exported, reason = points[0], state.no_snapshot or str(error)
            rank = SavedRank(trainer.rank, exported.iteration.number, (), None, reason)
        is_point_exported = exported is held.point
        if is_point_exported and sum(each.block.bytes for each in shares) < sum(
            b.bytes for b in exported.replicated
        ):
            rank = replace(
                rank, tensors=None, no_tensors="its GPU was lost, and a rank of another node has its weights"
            )
        saved = SavedTrainer(
            pid=trainer.pid,
            descriptors=_descriptors(trainer),
            arena=shared.arena,
            device=shared.first_device,
            environment=dict(trainer.environment),
            gpus=tuple(trainer.gpus),
            models={gpu: self._supervisor.gpus.model(gpu) for gpu in trainer.gpus_in_use},
            is_named=trainer.is_named,
            world_size=trainer.world_size,
            communicators={
                slot: CommunicatorRank(j.name, j.rank, j.size) for slot, j in trainer.communicators.items()
            },
            barred=state.barred,
            validated=state.validated,
            next_validation=state.next_validation,
            holdings=held,
            weights=None,
            number=trainer.number,
            is_sharing=trainer.is_sharing,
            binding=trainer.binding,
        )
        return _Part(
            rank,
            saved,
            self._pieces(snapshot),
            self._pieces(private),
            self._pieces(weights),
            is_point_exported,
        )

    @staticmethod
    def _write(part: _Part, writer: device_state.Writer) -> tuple[SavedRank, SavedTrainer]:
        held, weights = part.trainer.holdings, None
        if held.snapshot:
            held = replace(held, snapshot=writer.add(held.snapshot, part.snapshot))
        if held.point:
            weights = writer.add(Point(held.point.position, objects=held.point.objects), part.weights)
            held = replace(held, point=writer.add(held.point, part.private))
        memory = _extents(held.point, weights) if part.is_point_exported else _extents(held.snapshot)
        return replace(part.rank, memory=memory), replace(part.trainer, holdings=held, weights=weights)
