"""The job's ranks, and their groups."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from mulligan.errors import MulliganError
from mulligan.protocol import messages, orders
from mulligan.protocol.gate import GateState
from mulligan.protocol.trainer import Trainer


class Group(list[Trainer]):
    """The ranks that communicators tie together, however indirectly. They are gated and recovered as one.

    Once made, it is not changed.
    """

    @functools.cached_property
    def numbers(self) -> list[int]:
        return [member.number for member in self]

    @property
    def ranks(self) -> list[int]:
        return sorted(member.rank for member in self)

    @property
    def has_exited(self) -> bool:
        return not any(member.alive for member in self)

    @property
    def is_exact(self) -> bool:
        """Whether a replay must give the bits of the first run."""
        return all(member.validation.exact_on == member.placement for member in self)

    @property
    def is_varying(self) -> bool:
        """Whether a replay has shown that its kernels are not deterministic."""
        return any(member.validation.validated == "inconclusive" for member in self)

    def send(self, message: object) -> None:
        for member in self:
            member.send(message)


class Ranks:
    def __init__(self, gate: GateState) -> None:
        self._gate = gate
        self._trainers: dict[int, Trainer] = {}
        self._groups: dict[Trainer, Group] | None = None
        self._unnamed: list[Trainer] = []
        self._totals: dict[int, dict[str, int]] = {}
        self.steps_done = 0
        """By trainers that have exited."""

    def __iter__(self) -> Iterator[Trainer]:
        return iter(self._trainers.values())

    def __len__(self) -> int:
        return len(self._trainers)

    def __getitem__(self, number: int) -> Trainer:
        return self._trainers[number]

    def get(self, number: int) -> Trainer | None:
        return self._trainers.get(number)

    def with_rank(self, rank: int) -> Trainer:
        """For an operator's call."""
        ranks = {trainer.rank: trainer for trainer in self}
        if rank not in ranks:
            listed = ", ".join(map(str, sorted(ranks)))
            known = f"its ranks are {listed}" if ranks else "no process is using a GPU"
            raise MulliganError(f"there is no rank {rank} in this job; {known}")
        return ranks[rank]

    def add(self, trainer: Trainer, state: orders.PersistedRankState) -> None:
        self._trainers[trainer.number], self._groups = trainer, None
        self._gate.admit(trainer.number, state.points)
        trainer.all_points = self._gate.points
        trainer.continue_from(state)
        if not trainer.is_named:
            self._unnamed.append(trainer)

    def remove(self, trainer: Trainer) -> None:
        del self._trainers[trainer.number]
        self._gate.forget(trainer.number)
        self._groups = None

    def join(self, trainer: Trainer, slot: int, join: messages.Join) -> bool:
        """Records one of the script's communicators. Returns whether that has given the trainer its rank."""
        if (known := trainer.communicators.get(slot)) is None or known.name != join.name:
            self._groups = None
        trainer.communicators[slot] = join
        if gives_rank := not trainer.is_named and join.size > 1:
            trainer.rank, trainer.is_named, trainer.world_size = join.rank, True, join.size
        return gives_rank

    def number_the_unnamed(self) -> list[Trainer]:
        """A process whose launcher gave it no rank takes a free number, until a communicator gives it one.

        Returns those whose numbers have changed.
        """
        self._unnamed = [each for each in self._unnamed if not each.is_named and self.get(each.number)]
        if not self._unnamed:
            return []
        taken, changed = {each.rank for each in self if each.is_named and each.alive}, []
        for trainer in self._unnamed:
            if trainer.rank < 0 or trainer.rank in taken:
                changed.append(trainer)
            elif trainer.alive:
                taken.add(trainer.rank)
        free = (rank for rank in itertools.count() if rank not in taken)
        for trainer in changed:
            trainer.rank = next(free)
        return changed

    def add_to_summary(self, trainer: Trainer) -> None:
        totals = self._totals.setdefault(trainer.rank, {"calls": 0, "round_trips": 0})
        totals["calls"] += trainer.shared.calls
        totals["round_trips"] += trainer.shared.round_trips
        self.steps_done = max(self.steps_done, trainer.shared.iterations_logged)

    def summary(self) -> dict[str, Any]:
        ranks = [{"rank": rank, **self._totals[rank]} for rank in sorted(self._totals)]
        return {"steps": self.steps_done, "ranks": ranks}

    @property
    def have_begun(self) -> bool:
        return bool(self._trainers or self._totals)

    def groups(self) -> list[Group]:
        return [group for trainer, group in self._find().items() if group[0] is trainer]

    def group_of(self, trainer: Trainer) -> Group:
        return self._find().get(trainer) or Group([trainer])

    def joint_group_of(self, trainers: Iterable[Trainer]) -> Group:
        groups = {group[0]: group for group in map(self.group_of, trainers)}
        return Group(itertools.chain.from_iterable(groups.values()))

    def _find(self) -> dict[Trainer, Group]:
        if self._groups is not None:
            return self._groups
        members: defaultdict[str, list[Trainer]] = defaultdict(list)
        for trainer in self._trainers.values():
            for join in trainer.communicators.values():
                members[join.name].append(trainer)
        groups = self._groups = {}
        for trainer in self._trainers.values():
            if trainer not in groups:
                group = groups[trainer] = Group([trainer])
                for member in group:
                    for join in member.communicators.values():
                        for other in members.pop(join.name, ()):
                            if other not in groups:
                                groups[other] = group
                                group.append(other)
        return groups


def check_replayable(group: Iterable[Trainer]) -> None:
    for member in group:
        if member.unreplayable:
            raise MulliganError(f"on rank {member.rank}, {member.unreplayable}")
