"""Faults that are waiting to be injected."""

from collections.abc import Mapping

from mulligan.coordinator.state import JobState
from mulligan.errors import MulliganError
from mulligan.faults import OUTSIDE_STEPS, SILENT, Fault
from mulligan.protocol import messages
from mulligan.protocol.trainer import Trainer


class Injections:
    def __init__(self, job: JobState, gpus: int) -> None:
        self._ranks, self._stop = job.ranks, job.stop
        self.gpus = gpus
        """How many the job may use, on all nodes."""
        self.pending: dict[int, Fault] = {}
        self._unrecovered: list[Fault] = []
        self.given: list[Fault] = []
        self._added = 0

    def add(self, fault: Fault) -> int:
        """Returns its number."""
        self._check_rank(fault)
        for trainer in self._ranks.without_helpers:
            now = trainer.shared.iteration
            if trainer.rank == (fault.rank or 0) and fault.step is not None and fault.step < now:
                raise MulliganError(f"cannot inject {fault}: rank {trainer.rank} is already in step {now}")
        self._added += 1
        self.pending[self._added] = fault
        self.given.append(fault)
        self._arm_all()
        return self._added

    def continue_from(self, pending: Mapping[int, Fault], added: int) -> None:
        self.pending, self.given, self._added = dict(pending), list(pending.values()), added

    def _check_rank(self, fault: Fault) -> None:
        """Until a trainer has said how large the job is, it can have as many ranks as there are GPUs."""
        ranks = self._ranks.without_helpers
        sizes = [trainer.world_size for trainer in ranks if trainer.world_size]
        count = max(sizes, default=self.gpus)
        if not sizes and len(ranks) == 1 and ranks[0].is_the_whole_job:
            count = 1
        if (fault.rank or 0) >= count and fault.rank not in {trainer.rank for trainer in ranks}:
            known = "only rank 0" if count == 1 else f"ranks 0 to {count - 1}"
            raise MulliganError(f"cannot inject {fault}: there is no rank {fault.rank}; this job has {known}")

    def check_pending(self) -> None:
        """As more is known of the job's size. A fault for a rank that it does not have stops the job."""
        try:
            for fault in self.pending.values():
                self._check_rank(fault)
        except MulliganError as error:
            self._stop(str(error))

    def injected(self, number: int) -> Fault | None:
        fault = self.pending.pop(number, None)
        if fault and fault.kind in SILENT:  # no recovery may follow, to let the next one come
            self._arm_all()
        elif fault:
            self._unrecovered.append(fault)
        return fault

    def recovered(self) -> None:
        self._unrecovered = []
        self._arm_all()

    def _arm_all(self) -> None:
        for trainer in self._ranks:
            self.arm(trainer)

    def arm(self, trainer: Trainer) -> None:
        in_steps = [f for f in (*self.pending.values(), *self._unrecovered) if f.phase not in OUTSIDE_STEPS]
        latest_step = min((fault.step for fault in in_steps if fault.step is not None), default=0)
        own = {number: fault for number, fault in self.pending.items() if (fault.rank or 0) == trainer.rank}
        trainer.send(messages.Arm({} if trainer.is_helper else own, latest_step))
