"""Faults that are waiting to strike."""

from collections.abc import Collection, Mapping

from mulligan.errors import MulliganError
from mulligan.job.faults import OUTSIDE_STEPS, SILENT, Fault
from mulligan.protocol import messages
from mulligan.protocol.trainer import Trainer


class Injections:
    def __init__(self, gpus: int) -> None:
        """`gpus` counts those of all nodes, without spares."""
        self.pending: dict[int, Fault] = {}
        self._unrecovered: list[Fault] = []
        self.gpus = gpus
        self.given: list[Fault] = []
        self._added = 0

    def add(self, fault: Fault, trainers: Collection[Trainer]) -> int:
        """Returns its number."""
        self.check_rank(fault, trainers)
        for trainer in trainers:
            if (
                trainer.rank == (fault.rank or 0)
                and fault.step is not None
                and fault.step < trainer.shared.iteration
            ):
                now = trainer.shared.iteration
                raise MulliganError(f"cannot inject {fault}: rank {trainer.rank} is already in step {now}")
        self._added += 1
        self.pending[self._added] = fault
        self.given.append(fault)
        for trainer in trainers:
            self.arm(trainer)
        return self._added

    def continue_from(self, pending: Mapping[int, Fault], added: int) -> None:
        self.pending, self.given, self._added = dict(pending), list(pending.values()), added

    def check_rank(self, fault: Fault, trainers: Collection[Trainer]) -> None:
        """Until a trainer has said how large the job is, it can have as many ranks as there are GPUs."""
        sizes = [trainer.world_size for trainer in trainers if trainer.world_size]
        count = max(sizes, default=self.gpus)
        if not sizes and len(trainers) == 1 and next(iter(trainers)).is_the_whole_job:
            count = 1
        if (fault.rank or 0) >= count and fault.rank not in {trainer.rank for trainer in trainers}:
            known = "only rank 0" if count == 1 else f"ranks 0 to {count - 1}"
            raise MulliganError(f"cannot inject {fault}: there is no rank {fault.rank}; this job has {known}")

    def struck(self, number: int) -> Fault | None:
        fault = self.pending.pop(number, None)
        self._unrecovered += [fault] if fault and fault.kind not in SILENT else []
        return fault

    def recovered(self, trainers: Collection[Trainer]) -> None:
        self._unrecovered = []
        for trainer in trainers:
            self.arm(trainer)

    def arm(self, trainer: Trainer) -> None:
        in_steps = [f for f in (*self.pending.values(), *self._unrecovered) if f.phase not in OUTSIDE_STEPS]
        turn = min((fault.step for fault in in_steps if fault.step is not None), default=0)
        own = {number: fault for number, fault in self.pending.items() if (fault.rank or 0) == trainer.rank}
        trainer.send(messages.Arm(own, turn))
