"""What the ranks' checksums say, step by step, and what in them is odd. No I/O.

Ranks are named by trainer number. Twins are ranks whose weights were equal after the last update.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Reversible, Set
from dataclasses import dataclass
from typing import Literal

from mulligan.protocol.messages import Mark

Marks = Mapping[int, Mark]
"""Of one step, by rank."""
History = Mapping[int, Mapping[int, Mark]]
"""By rank, and then by step."""

_FEW_BLOCKS = 4  # a script that loads or swaps its weights changes more, and a failing memory cell does not
_PROBATION_GROWTH = 4
_MOST_FALSE_ALARMS = 4


@dataclass(frozen=True)
class Anomaly:
    """Something that the script may have done. If it did, it does so again in a replay."""

    kind: Literal["changed", "split", "nan", "unrepeated"]
    step: int
    ranks: tuple[int, ...]
    """Those whose marks show it."""
    suspects: tuple[int, ...] = ()
    """Those that are to blame if the hardware is. Empty if only a replay can tell."""
    blocks: frozenset[int] = frozenset()
    is_unexplained: bool = False
    """Only calls that had always left these blocks unchanged have named them."""

    def recurs(self, history: History) -> bool | None:
        """None until the replay has shown."""
        marks = [mark for rank in self.ranks if (mark := history[rank].get(self.step))]
        if len(marks) < len(self.ranks):
            return None
        if self.kind == "changed":
            return any(self.blocks.intersection(mark.changed) for mark in marks)
        digests = [mark.before if self.blocks else mark.after for mark in marks]
        if None in digests:
            return None
        return any(mark.has_nan for mark in marks) if self.kind == "nan" else len(set(digests)) > 1


class ChecksumHistory:
    def __init__(self) -> None:
        self.marks: defaultdict[int, dict[int, Mark]] = defaultdict(dict)
        """Since the last snapshot."""
        self._weights: dict[int, int | None] = {}
        """A digest, as of the last step that the whole group has reported."""
        self._restless: defaultdict[int, set[int]] = defaultdict(set)
        """Blocks that the script writes between updates."""
        self._false_alarms = Counter[int]()
        """How often the script has changed a block with no call, or with one that seemed only to read."""
        self._independent: dict[int, int] = {}
        """Ranks that the script has made differ from their twins, and for how many more steps they must
        equal another rank before they are compared again."""
        self._splits = Counter[int]()
        self._finite: set[int] = set()

    def twins(self, rank: int, group: Iterable[int]) -> list[int]:
        """With the rank itself."""
        mine = self._weights.get(rank)
        if mine is None or rank in self._independent:
            return [rank]
        return [other for other in group if self._weights.get(other) == mine]

    def class_of(self, rank: int) -> int | None:
        """The same for twins."""
        return None if rank in self._independent else self._weights.get(rank)

    def has_weights(self, rank: int) -> bool:
        return rank in self._weights

    def is_finite(self, rank: int) -> bool:
        return rank in self._finite

    def add(self, rank: int, mark: Mark) -> None:
        self.marks[rank][mark.step] = mark

    def finished(self, step: int, group: Reversible[int]) -> Marks | None:
        """If every rank has reported the step's update."""
        marks = {}
        for rank in reversed(group):  # from those that are likely to report last
            if (mark := self.marks[rank].get(step)) is None or mark.after is None:
                return None
            marks[rank] = mark
        return dict(reversed(marks.items()))

    def examine(self, marks: Marks) -> Anomaly | None:
        """`marks` may be from before the update, or of one rank alone."""
        found = self._find_writes(marks)
        if all(mark.after is not None for mark in marks.values()):
            found = found or self._find_split(marks) or self._find_nan(marks)
            self.accept(marks)
        return found

    def accept(self, marks: Marks) -> None:
        """Of a finished step."""
        results = Counter(mark.after for mark in marks.values()) if self._independent else Counter()
        for rank, mark in marks.items():
            self._weights[rank] = mark.after
            (self._finite.discard if mark.has_nan else self._finite.add)(rank)
            if mark.is_new_model:
                self._forget_script(rank)
            elif rank in self._independent:
                steps = self._independent.pop(rank) - 1 if results[mark.after] > 1 else self._probation(rank)
                if steps:
                    self._independent[rank] = steps

    def excuse(self, anomaly: Anomaly) -> None:
        for rank in anomaly.ranks:
            if anomaly.kind == "nan":
                self._finite.discard(rank)
            elif anomaly.kind == "split":
                self._splits[rank] += 1
                self._independent[rank] = self._probation(rank)
            self._restless[rank] |= anomaly.blocks
            self._false_alarms[rank] += anomaly.is_unexplained

    def odd_writes(
        self,
        rank: int,
        mark: Mark,
        everywhere: Set[int] = frozenset(),
        unexplained_everywhere: Set[int] = frozenset(),
    ) -> frozenset[int]:
        """The changed blocks that the script is not taken to have written."""
        unexplained = frozenset(mark.unexplained) - unexplained_everywhere
        if unexplained and self._false_alarms[rank] < _MOST_FALSE_ALARMS:
            return unexplained
        changed = frozenset(mark.changed) - everywhere
        return changed - self._restless[rank] if len(changed) <= _FEW_BLOCKS else frozenset()

    def prune(self, rank: int, step: int) -> None:
        trail = self.marks[rank]
        while (oldest := next(iter(trail), step)) < step:
            del trail[oldest]

    def forget(self, rank: int) -> None:
        for table in (self.marks, self._weights):
            table.pop(rank, None)
        self._finite.discard(rank)
        self._forget_script(rank)

    def _forget_script(self, rank: int) -> None:
        for table in (self._restless, self._independent, self._splits, self._false_alarms):
            table.pop(rank, None)

    def _probation(self, rank: int) -> int:
        """It grows, or a script that lets its replicas differ now and then would be replayed each time."""
        return int(_PROBATION_GROWTH ** self._splits[rank])

    def _find_writes(self, marks: Marks) -> Anomaly | None:
        if not any(mark.changed for mark in marks.values()):
            return None
        # No fault strikes the same block of every rank at once.
        everywhere = _common([mark.changed for mark in marks.values()])
        unexplained_everywhere = _common([mark.unexplained for mark in marks.values()])
        for rank, mark in marks.items():
            twins = {twin: marks[twin].before for twin in self.twins(rank, marks)}
            if len(twins) > 1 and None not in twins.values():
                if mark.changed and len(set(twins.values())) > 1:
                    written = tuple(twin for twin in twins if marks[twin].changed)
                    suspects = written if len(written) < len(twins) else _minority(twins)
                    return Anomaly("split", mark.step, tuple(twins), suspects, frozenset(mark.changed))
            elif odd := self.odd_writes(rank, mark, everywhere, unexplained_everywhere):
                return Anomaly("changed", mark.step, (rank,), (rank,), odd, odd.issubset(mark.unexplained))
            if len(everywhere) <= _FEW_BLOCKS:
                self._restless[rank] |= everywhere
        return None

    def _find_split(self, marks: Marks) -> Anomaly | None:
        results: defaultdict[int | None, dict[int, int | None]] = defaultdict(dict)
        for rank, mark in marks.items():
            if rank not in self._independent:
                results[self._weights.get(rank)][rank] = mark.after
        for weights, twins in results.items():
            if weights is not None and len(set(twins.values())) > 1:
                return Anomaly("split", marks[min(twins)].step, tuple(twins), _minority(twins))
        return None

    def _find_nan(self, marks: Marks) -> Anomaly | None:
        ranks = tuple(rank for rank, mark in marks.items() if mark.has_nan and rank in self._finite)
        return Anomaly("nan", marks[ranks[0]].step, ranks) if ranks else None


def _common(blocks: list[tuple[int, ...]]) -> set[int]:
    return set(blocks[0]).intersection(*blocks[1:]) if len(blocks) > 1 else set()


def _minority(digests: Mapping[int, int | None]) -> tuple[int, ...]:
    ((commonest, votes),) = Counter(digests.values()).most_common(1)
    odd = tuple(rank for rank, digest in digests.items() if digest != commonest)
    return odd if 2 * votes > len(digests) else ()


def _differing(one: History, other: History, step: int, field: str) -> list[int]:
    values = {
        rank: {getattr(run[rank].get(step), field, None) for run in (one, other)}
        for rank in one.keys() & other.keys()
    }
    return sorted(rank for rank, pair in values.items() if len(pair) > 1 and None not in pair)


def first_difference(one: History, other: History) -> int | None:
    """The first step whose update found or left other weights in one run than in the other."""
    steps = sorted({step for trail in one.values() for step in trail})
    return next((s for s in steps for field in ("before", "after") if _differing(one, other, s, field)), None)


def culprits(first: History, replay: History) -> tuple[int, ...]:
    """The ranks whose numbers went wrong before the others'. Empty if all did at once, by a collective."""
    if (step := first_difference(first, replay)) is not None:
        for field in ("before", "after", "private"):
            is_whole = all(
                getattr(t.get(step), field, None) is not None for t in (*first.values(), *replay.values())
            )
            if is_whole and 0 < len(ranks := _differing(first, replay, step, field)) < len(first):
                return tuple(ranks)
    return ()
