"""Which trainers are tied to each other by communicators, however indirectly."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from mulligan.protocol.trainer import Trainer


class Numbers(Collection[int]):
    """Those of a group, without a list that each of thousands of arrivals would have to make."""

    def __init__(self, group: Sequence[Trainer]) -> None:
        self._group = group

    def __len__(self) -> int:
        return len(self._group)

    def __iter__(self) -> Iterator[int]:
        return (member.number for member in self._group)

    def __reversed__(self) -> Iterator[int]:
        return (member.number for member in reversed(self._group))

    def __contains__(self, number: object) -> bool:
        return any(member.number == number for member in self._group)


class Groups:
    def __init__(self, trainers: Mapping[int, Trainer]) -> None:
        self._trainers = trainers
        self._groups: dict[Trainer, list[Trainer]] | None = None

    def forget(self) -> None:
        """Trainers or communicators have come or gone."""
        self._groups = None

    def all(self) -> list[list[Trainer]]:
        return [group for trainer, group in self._find().items() if group[0] is trainer]

    def of(self, trainers: Iterable[Trainer]) -> list[Trainer]:
        """The caller must not change it."""
        known = self._find()
        groups = {group[0]: group for each in trainers if (group := known.get(each, [each]))}
        if len(groups) == 1:
            return groups.popitem()[1]
        return [member for group in groups.values() for member in group]

    def _find(self) -> dict[Trainer, list[Trainer]]:
        if self._groups is not None:
            return self._groups
        members: defaultdict[str, list[Trainer]] = defaultdict(list)
        for trainer in self._trainers.values():
            for join in trainer.communicators.values():
                members[join.name].append(trainer)
        groups = self._groups = {}
        for trainer in self._trainers.values():
            if trainer not in groups:
                group = groups[trainer] = [trainer]
                for member in group:
                    for join in member.communicators.values():
                        for other in members.pop(join.name, ()):
                            if other not in groups:
                                groups[other] = group
                                group.append(other)
        return groups
