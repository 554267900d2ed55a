"""Decides which communicators outlive a fault. No I/O.

One may if no member has lost its context, and every call that a member has made on it has its partners.
Those calls then finish by themselves, on garbage at worst, and leave it as good as new.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping

from mulligan.protocol.gate import is_consistent
from mulligan.protocol.points import Count


class Sparing:
    """For one freeze. Ranks are named by their numbers."""

    def __init__(self, names: Mapping[int, Collection[str]], lost: Collection[int]) -> None:
        """`names` are those of each rank's communicators."""
        touched = {name for number in lost for name in names.get(number, ())}
        self.spared = {number: left for number, own in names.items() if (left := frozenset(own) - touched)}
        """Those that might be kept, of each rank that has any."""
        self._awaited = set(self.spared)
        self._counts: defaultdict[str, list[Mapping[str, Count]]] = defaultdict(list)

    def hear(self, number: int, issued: Mapping[str, Count]) -> dict[int, frozenset[str]]:
        """What each rank keeps, once the last has told what it has issued on those that are sound."""
        if number not in self._awaited:
            return {}
        self._awaited.remove(number)
        for name, count in issued.items():
            self._counts[name].append({name: count})
        if self._awaited:
            return {}
        kept = {name for name, counts in self._counts.items() if is_consistent(counts)}
        return {number: spared & kept for number, spared in self.spared.items()}
