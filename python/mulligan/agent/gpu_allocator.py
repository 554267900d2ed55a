"""Finds a trainer another GPU of its node: after a fault, or on request."""

import contextlib
from collections.abc import Mapping

from mulligan.agent.gpus import Gpus
from mulligan.agent.trainer import LocalTrainer
from mulligan.errors import MulliganError
from mulligan.host.memory import format_size
from mulligan.protocol import orders

_CONTEXT_BYTES = 768 << 20  # generous for a context, NCCL's buffers and the libraries' kernels
_CONTEXT_SHARE = 0.25


class GpuAllocator:
    def __init__(self, gpus: Gpus, trainers: Mapping[int, LocalTrainer]) -> None:
        self._gpus, self._trainers = gpus, trainers

    def free(self) -> list[int]:
        used = self._users()
        return [gpu for gpu in self._gpus.healthy() if gpu not in used]

    def after_fault(
        self, trainer: LocalTrainer, sharing: int | None, elsewhere: int | None
    ) -> orders.Replaced:
        gpus, changes = self._gpus, list[orders.Change]()
        if elsewhere is not None and (old := trainer.gpus_in_use[0]) not in gpus.retired:
            with contextlib.suppress(MulliganError):  # then it tries again where it is
                self.take(trainer, new := self.find(trainer, None, elsewhere))
                changes.append(orders.Change(old, new, "has the same fault again and again"))
        for gpu in trainer.gpus_in_use:
            usable, is_shared = gpus.usable(gpu), False
            if usable is None:
                why = f"{trainer.name_gpu(gpu)} {gpus.retired[gpu]}, and no spare is left (see --spare-gpus)"
                if sharing is None or len(trainer.gpus_in_use) > 1:
                    return orders.Replaced(tuple(changes), why)
                if (usable := self._roomiest(gpu, sharing)) is None:
                    return orders.Replaced((), f"{why}, nor has another GPU room for {format_size(sharing)}")
                trainer.is_sharing = is_shared = usable in self._users()
            if usable != gpu:
                trainer.move(gpu, usable)
                changes.append(orders.Change(gpu, usable, gpus.retired[gpu], is_shared))
        return orders.Replaced(tuple(changes))

    def find(self, trainer: LocalTrainer, wanted: int | None, needed: int) -> int:
        if len(trainer.gpus_in_use) > 1:
            raise MulliganError("it uses several GPUs")
        (old,), gpus, users, free = trainer.gpus_in_use, self._gpus, self._users(), self.free()
        offer = (
            f"free GPUs: {', '.join(map(str, sorted(free)))}" if free else "no GPU is free (see --spare-gpus)"
        )
        if wanted is None and not free:
            raise MulliganError(offer)
        new = free[-1] if wanted is None else wanted
        if new not in free:
            problem = (
                f"is in use by rank {users[new]}"
                if new in users
                else gpus.retired.get(new, "is not the job's")
            )
            raise MulliganError(f"GPU {new} {problem}; {offer}")
        if gpus.model(new) != gpus.model(old):
            raise MulliganError(
                f"it chose its kernels for a {gpus.model(old)}, and GPU {new} is a {gpus.model(new)}"
            )
        room = gpus.free_bytes(new)
        if room is not None and room < needed:
            raise MulliganError(f"it needs {format_size(needed)}, and GPU {new} has {format_size(room)} free")
        return new

    def take(self, trainer: LocalTrainer, gpu: int) -> None:
        (old,) = trainer.gpus_in_use
        trainer.move(old, gpu)
        if trainer.is_sharing:  # the old one is no spare
            old = gpu
        self._gpus.note_move(old, gpu)
        trainer.is_sharing = False

    def _users(self) -> dict[int, int]:
        return {gpu: other.rank for other in self._trainers.values() for gpu in other.gpus_in_use}

    def _roomiest(self, old: int, needed: int) -> int | None:
        """The GPU of the same model with the most free memory, among those that are not shared yet."""
        gpus = self._gpus
        crowded = {gpu for other in self._trainers.values() if other.is_sharing for gpu in other.gpus_in_use}
        room = {
            gpu: gpus.free_bytes(gpu) or 0
            for gpu in gpus.healthy()
            if gpu not in crowded and gpus.model(old) in ("", gpus.model(gpu))
        }
        best = max(room, key=room.__getitem__, default=None)
        margin = min(_CONTEXT_BYTES, _CONTEXT_SHARE * room[best]) if best is not None else 0
        return best if best is not None and room[best] >= needed + margin else None
