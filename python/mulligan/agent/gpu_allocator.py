"""Finds a trainer another GPU of its node: after a fault, on request, or for a restore."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from mulligan.agent.gpus import Gpus
from mulligan.agent.trainer import LocalTrainer
from mulligan.checkpoints.manifest import SavedTrainer
from mulligan.errors import MulliganError
from mulligan.host.memory import format_size
from mulligan.job.device_numbers import VISIBLE
from mulligan.protocol import orders

_CONTEXT_BYTES = 768 << 20  # generous for a context, NCCL's buffers and the libraries' kernels
_CONTEXT_SHARE = 0.25


class User(Protocol):
    """Of this node's GPUs: a trainer whose proxy is here, whichever node it is of."""

    is_helper: bool
    is_sharing: bool

    @property
    def name(self) -> str: ...
    @property
    def gpus_in_use(self) -> list[int]: ...


class GpuAllocator:
    def __init__(self, gpus: Gpus, trainers: Mapping[int, LocalTrainer]) -> None:
        self._gpus, self._trainers = gpus, trainers
        self.guests: Collection[User] = ()
        gpus.in_use = lambda: {*self._users(), *self._borrowed()}

    def free(self) -> list[int]:
        used = {*self._users(), *self._gpus.occupied()}
        return [gpu for gpu in self._gpus.healthy() if gpu not in used]

    def after_fault(self, trainer: LocalTrainer, order: orders.Replace) -> orders.Replaced:
        gpus, changes, sharing = self._gpus, list[orders.GpuChange](), order.sharing
        if order.elsewhere is not None and (old := trainer.gpus_in_use[0]) not in gpus.retired:
            with contextlib.suppress(MulliganError):  # then it tries again where it is
                self.take(trainer, new := self.find(trainer, None, order.elsewhere))
                changes.append(orders.GpuChange(old, new, orders.KEEPS_FAILING))
        for gpu in trainer.gpus_in_use:
            usable = gpus.usable(gpu)
            if usable is None:
                why = f"{trainer.name_gpu(gpu)} {gpus.retired[gpu]}, and no spare is left (see --spare-gpus)"
                why += self._tell_of_occupied()
                if sharing is None or len(trainer.gpus_in_use) > 1:
                    return orders.Replaced(tuple(changes), why, gpus.retired[gpu])
                if (usable := self._roomiest(gpu, sharing, trainer.is_helper)) is None:
                    return orders.Replaced((), f"{why}, nor has another GPU room for {format_size(sharing)}")
            if usable != gpu:
                trainer.move(gpu, usable)
                changes.append(orders.GpuChange(gpu, usable, gpus.retired[gpu]))
        return orders.Replaced(tuple(changes))

    def lend(self, trainer: LocalTrainer, order: orders.Replace) -> orders.Replaced:
        (old, *others), needed = trainer.gpus_in_use, order.sharing or 0
        if others:
            return orders.Replaced((), "it uses several GPUs")
        if (new := self._roomiest(old, needed)) is None:
            return orders.Replaced((), f"no GPU of its node has {format_size(needed)} free to replay them")
        trainer.borrowed_gpus = trainer.gpus_with(old, new)
        return orders.Replaced()

    def follow_rank(self, trainer: LocalTrainer) -> None:
        """A new helper finds its rank's GPU under the same device number, wherever the rank has moved."""
        rank, visible = self._rank_of(trainer), trainer.environment.get(VISIBLE)
        if rank and rank.environment.get(VISIBLE) == visible and len(rank.gpus) == len(trainer.gpus):
            for device in rank.devices_in_use:
                trainer.move(trainer.gpus[device], rank.gpus[device])

    def must_leave(self, trainer: LocalTrainer) -> bool:
        """Whether it has begun to use a GPU that others have had to leave, as after a launcher's restart."""
        is_here = trainer.proxy and not (trainer.proxy.is_killed or trainer.hosted)
        is_using = is_here and trainer.alive and trainer.shared.devices_used
        return bool(is_using) and not self._gpus.abandoned.isdisjoint(trainer.gpus_in_use)

    def main_gpu(self, trainer: LocalTrainer) -> int:
        """A helper works on its rank's, and often has an idle context on device 0 too."""
        rank = self._rank_of(trainer)
        shared = (gpu for gpu in trainer.gpus_in_use if rank and gpu in rank.gpus_in_use)
        return next(shared, trainer.gpus_in_use[0])

    def _rank_of(self, trainer: LocalTrainer) -> LocalTrainer | None:
        ranks = (each for each in self._trainers.values() if trainer.is_helper and not each.is_helper)
        return next((each for each in ranks if each.pid in trainer.origin.ancestors), None)

    def find(self, trainer: LocalTrainer, wanted: int | None, needed: int, may_share: bool = False) -> int:
        if len(trainer.gpus_in_use) > 1:
            raise MulliganError("it uses several GPUs")
        return self.find_like(self._gpus.model(trainer.gpus_in_use[0]), wanted, needed, may_share)

    def find_like(self, model: str, wanted: int | None, needed: int, may_share: bool) -> int:
        gpus, users, free = self._gpus, self._users(), self.free()
        listed = ", ".join(map(str, sorted(free)))
        offer = f"free GPUs: {listed}" if free else "no GPU is free (see --spare-gpus)"
        if wanted is None and not free:
            raise MulliganError(offer + self._tell_of_occupied())
        alike = [gpu for gpu in free if model in ("", gpus.model(gpu))]
        new = (alike or free)[-1] if wanted is None else wanted
        if new in users and not may_share:
            raise MulliganError(f"GPU {new} is in use by {users[new].name}; {offer}")
        if new in gpus.occupied():
            raise MulliganError(f"GPU {new} is in use by another program; {offer}")
        if new not in gpus.healthy():
            problem = gpus.retired.get(new, "is not the job's")
            raise MulliganError(f"GPU {new} {problem}; {offer}")
        if model not in ("", gpus.model(new)):
            raise MulliganError(f"it chose its kernels for a {model}, and GPU {new} is a {gpus.model(new)}")
        room = gpus.free_bytes(new)
        if room is not None and needed and new in users:
            needed += int(_margin(room))
        if room is not None and room < needed:
            raise MulliganError(f"it needs {format_size(needed)}, and GPU {new} has {format_size(room)} free")
        return new

    def take(self, trainer: LocalTrainer, gpu: int, is_shared: bool = False) -> None:
        (old,) = trainer.gpus_in_use
        is_unused = gpu not in self._users() and not self._gpus.is_spare(gpu)
        if is_unused and old in self._gpus.retired:
            self._gpus.exchange(old, gpu)
        trainer.move(old, gpu)
        user = self._users().get(old)
        self._gpus.note_move(gpu if user and not user.is_helper else old, gpu)  # one in use becomes no spare
        trainer.is_sharing = is_shared

    def gpus_to_save(self, trainer: LocalTrainer) -> list[int]:
        """For a checkpoint. A rank that is on another node is given a GPU that no other rank here has."""
        ranks = [each for each in self._trainers.values() if not each.is_helper]
        taken = {gpu for each in ranks if not each.hosted for gpu in each.gpus_in_use}
        homes = {}
        for each in (each for each in ranks if each.hosted):
            (old,) = each.gpus_in_use
            unused = (gpu for gpu in (old, *self._gpus.broken(), *self._gpus.healthy()) if gpu not in taken)
            taken.add(new := next(unused, old))
            homes[each] = each.gpus_with(old, new)
        return homes.get(trainer, trainer.gpus)

    def assign(
        self, saved: Sequence[SavedTrainer], retired: Collection[str], may_lack: bool = False
    ) -> dict[int, int]:
        """From the GPUs of a checkpoint to this node's. With `may_lack`, broken ones fill the gaps."""
        used = {gpu: model for each in saved for gpu, model in each.models.items()}
        others = set(self._gpus.occupied()) - used.keys()
        healthy = {gpu: self._gpus.model(gpu) for gpu in self._gpus.healthy() if gpu not in others}
        suspects = [gpu for gpu in healthy if self._gpus.uuids[gpu] in retired]
        lacking = max(len(used) - len(healthy), 0) * may_lack
        broken = sorted(self._gpus.broken(), key=lambda gpu: gpu not in used)[:lacking]
        broken *= len(broken) == lacking  # or else the error counts the healthy ones
        try:
            return assign_gpus(used, healthy | dict.fromkeys(broken, ""), [*suspects, *broken])
        except MulliganError as error:
            raise MulliganError(f"{error}{self._tell_of_occupied()}") from None

    def place(
        self, saved: Sequence[SavedTrainer], retired: Collection[str], may_lack: bool
    ) -> list[list[int]]:
        """Takes GPUs for a checkpoint's trainers. Returns those of each."""
        assigned, healthy = self.assign(saved, retired, may_lack), self._gpus.healthy()
        for old, model in (pair for each in saved for pair in each.models.items()):
            if assigned[old] not in healthy:
                self._gpus.assume_model(assigned[old], model)
                healthy.append(assigned[old])
        for old, new in assigned.items():
            self._gpus.note_move(old, new)
        # Ranks that shared a GPU have more device numbers than GPUs.
        devices = max((each.gpus.index(gpu) + 1 for each in saved for gpu in each.models), default=0)
        broken = [gpu for gpu in self._gpus.broken() if may_lack and gpu not in healthy]
        healthy += broken[: max(devices - len(healthy), 0)]
        return [order_gpus(each.gpus, {gpu: assigned[gpu] for gpu in each.models}, healthy) for each in saved]

    @property
    def _all_users(self) -> list[User]:
        return [*(each for each in self._trainers.values() if not each.hosted), *self.guests]

    def _users(self) -> dict[int, User]:
        """Of each GPU that is in use: a rank, if there is one."""
        ranks_last = sorted(self._all_users, key=lambda each: not each.is_helper)
        return {gpu: each for each in ranks_last for gpu in each.gpus_in_use}

    def _borrowed(self) -> set[int]:
        borrowers = (each for each in self._trainers.values() if each.borrowed_gpus)
        return {each.borrowed_gpus[device] for each in borrowers for device in each.devices_in_use}

    def _tell_of_occupied(self) -> str:
        listed = ", ".join(f"GPU {gpu}" for gpu in self._gpus.occupied())
        return listed and f"; another program is using {listed}"

    def _roomiest(self, old: int, needed: int, is_helper: bool = False) -> int | None:
        """The GPU of the same model with the most free memory. No loan is of one that two ranks share."""
        gpus, occupied = self._gpus, self._gpus.occupied()
        crowded = {gpu for other in self._all_users if other.is_sharing for gpu in other.gpus_in_use}
        crowded |= self._borrowed()
        room = {
            gpu: gpus.free_bytes(gpu) or 0
            for gpu in gpus.healthy()
            if gpu not in occupied
            if (is_helper or gpu not in crowded) and gpus.model(old) in ("", gpus.model(gpu))
        }
        best = max(room, key=room.__getitem__, default=None)
        return best if best is not None and room[best] >= needed + _margin(room[best]) else None


def _margin(room: int) -> float:
    """For one more context on a GPU."""
    return min(_CONTEXT_BYTES, _CONTEXT_SHARE * room)


def assign_gpus(
    used: Mapping[int, str], healthy: Mapping[int, str], suspects: Collection[int]
) -> dict[int, int]:
    """From old indices to new. Both mappings give each GPU's model, or "" if that is not known.

    A GPU keeps its index where it can. One that failed before is taken only if there is no other.
    """
    if len(healthy) < len(used):
        raise MulliganError(f"the job needs {len(used)} GPUs, and {len(healthy)} healthy ones are visible")
    assigned: dict[int, int] = {}
    for suspects_too, any_index in ((False, False), (False, True), (True, False), (True, True)):
        for old in sorted(used.keys() - assigned.keys()):
            fitting = (
                new
                for new, model in healthy.items()
                if new not in assigned.values() and (any_index or new == old)
                if (suspects_too or new not in suspects) and (model == used[old] or not (model and used[old]))
            )
            if (new := next(fitting, None)) is not None:
                assigned[old] = new
    for old in used.keys() - assigned.keys():
        others = ", ".join(sorted(set(healthy.values())))
        raise MulliganError(f"the job chose its kernels for a {used[old]}, and none is left among: {others}")
    return assigned


def order_gpus(old: Sequence[int], used: Mapping[int, int], healthy: Sequence[int]) -> list[int]:
    """A trainer's GPUs by device number. The numbers of those that it uses are in its log, and must stay."""
    needed = max(map(old.index, used)) + 1
    if len(healthy) < needed:
        raise MulliganError(f"a rank uses device {needed - 1}, so it must see {needed} healthy GPUs")
    slots = old[: len(healthy)]
    kept = {gpu: gpu for gpu in slots if gpu in healthy and gpu not in used.values()} | dict(used)
    fillers = (gpu for gpu in healthy if gpu not in kept.values())
    return [kept[gpu] if gpu in kept else next(fillers) for gpu in slots]
