"""What a checkpoint holds besides the processes: captured during the pause, and written afterwards."""

import os
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from mulligan.agent.supervisor import Supervisor
from mulligan.agent.trainer import LocalTrainer
from mulligan.checkpoints import builds, codec, device_state
from mulligan.checkpoints.device_state import Piece, pieces_of
from mulligan.checkpoints.export.description import describe_newest
from mulligan.checkpoints.manifest import DEVICE, CommunicatorRank, Extent, Manifest, SavedRank, SavedTrainer
from mulligan.errors import CriuError, MulliganError
from mulligan.host import disks
from mulligan.host.progress import Progress
from mulligan.job.settings import Settings
from mulligan.protocol import orders
from mulligan.protocol.points import Point
from mulligan.protocol.pool import NO_FILE, Pool


class _Captured(NamedTuple):
    rank: SavedRank
    trainer: SavedTrainer
    snapshot: list[Piece]
    private: list[Piece]
    weights: list[Piece]
    is_point_exported: bool


def _descriptors(trainer: LocalTrainer) -> tuple[int, ...]:
    numbers = {}
    with suppress(OSError):
        for link in Path(f"/proc/{trainer.pid}/fd").iterdir():
            with suppress(OSError):
                status = link.stat()
                numbers[status.st_dev, status.st_ino] = int(link.name)
    try:
        return tuple(numbers[each.st_dev, each.st_ino] for each in map(os.fstat, trainer.shared_files))
    except KeyError:
        raise orders.Exited(f"{trainer.name} has exited") from None


def _extents(*points: Point | None) -> tuple[Extent, ...]:
    pairs = (pair for point in points if point for pair in zip(point.saved, point.places, strict=True))
    return tuple(sorted(Extent(*block, offset) for block, offset in pairs))


class Capture:
    """Made while the node is paused. It keeps the snapshots that it refers to until `stack` is closed."""

    def __init__(self, supervisor: Supervisor, order: orders.Capture, stack: AsyncExitStack) -> None:
        self._supervisor, self._order, self._stack = supervisor, order, stack
        self._borrowed: dict[Pool, Pool] = {}
        self.trainers = sorted(supervisor.trainers.values(), key=lambda trainer: trainer.rank)
        if supervisor.trainers.keys() != order.states.keys():
            raise CriuError("a process is just beginning or ceasing to use a GPU")
        self._ranks = list(map(self._capture, self.trainers))
        self._retired = tuple(supervisor.gpus.uuids[gpu] for gpu in supervisor.gpus.retired)
        self._versions, self._builds = builds.identify(trainer.pid for trainer in self.trainers)

    def write(self, folder: Path, settings: Settings, reason: str, progress: Progress) -> Manifest:
        """On another thread."""
        pieces = (piece for each in self._ranks for piece in (*each.snapshot, *each.private, *each.weights))
        progress.expect(sum(piece.block.bytes for piece in pieces))
        with disks.create(folder / DEVICE) as file:
            writer = device_state.Writer(file, progress)
            written = [_write(each, writer) for each in self._ranks]
        return Manifest(
            job=settings.job,
            step=self._order.step,
            time=time.time(),
            reason=reason,
            versions=self._versions,
            ranks=tuple(rank for rank, _ in written),
            builds=self._builds,
            settings=codec.encode(replace(settings, faults=())),
            trainers=tuple(codec.encode(trainer) for _, trainer in written),
            retired=self._retired,
            build=builds.pack(folder),
        )

    def _borrow(self, pool: Pool) -> Pool:
        """Descriptors that stay valid if the trainer ends while its checkpoint is being written."""
        if pool not in self._borrowed:
            self._borrowed[pool] = Pool(*(file if file == NO_FILE else os.dup(file) for file in pool))
            for file in self._borrowed[pool].files:
                self._stack.callback(os.close, file)
        return self._borrowed[pool]

    def _capture(self, trainer: LocalTrainer) -> _Captured:
        state, weights = self._order.states[trainer.number], []
        for share in self._order.weights.get(trainer.number, ()):
            pool = self._borrow(self._supervisor.trainers[share.holder].pool)
            weights.append(Piece(share.block, share.checksum, pool, share.place))
        held, shared = state.points, trainer.shared
        snapshot = private = []
        if held.snapshot:
            trainer.lent.append(held.snapshot)
            self._stack.callback(trainer.lent.remove, held.snapshot)
            snapshot = pieces_of(held.snapshot, self._borrow(trainer.pool))
        if held.point:
            private = pieces_of(held.point, self._borrow(trainer.private_pool(held.point)))
        points, reason = [point for point in (held.point, held.snapshot) if point], ""
        try:
            exported, tensors = describe_newest(points, trainer.channel)
        except MulliganError as error:
            exported, tensors, reason = points[0], None, state.no_snapshot or str(error)
        missing = sum(each.bytes for each in exported.replicated) - sum(each.block.bytes for each in weights)
        if exported is held.point and missing > 0:
            tensors, reason = None, "its GPU was lost, and a rank of another node has its weights"
        rank = SavedRank(trainer.rank, exported.iteration.number, (), tensors, reason, trainer.is_helper)
        joins = trainer.communicators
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
            communicators={slot: CommunicatorRank(j.name, j.rank, j.size) for slot, j in joins.items()},
            barred=state.barred,
            validated=state.validated,
            next_validation=state.next_validation,
            points=held,
            weights=None,
            number=trainer.number,
            is_sharing=trainer.is_sharing,
            binding=trainer.binding,
        )
        return _Captured(rank, saved, snapshot, private, weights, exported is held.point)


def _write(captured: _Captured, writer: device_state.Writer) -> tuple[SavedRank, SavedTrainer]:
    held, weights = captured.trainer.points, None
    if held.snapshot:
        held = replace(held, snapshot=writer.add(held.snapshot, captured.snapshot))
    if held.point:
        weights = writer.add(Point(held.point.position, objects=held.point.objects), captured.weights)
        held = replace(held, point=writer.add(held.point, captured.private))
    memory = _extents(held.point, weights) if captured.is_point_exported else _extents(held.snapshot)
    trainer = structs.replace(captured.trainer, points=held, weights=weights)
    return replace(captured.rank, memory=memory), trainer
