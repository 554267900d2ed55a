"""The coordinator's time for one split of a communicator, as the ranks grow in number."""

import gc
import time
from collections.abc import Iterator

from benchmarks.figures import Figure, ratio
from benchmarks.stand import Failed, Stand
from mulligan.coordinator.rendezvous import Rendezvous
from mulligan.protocol.messages import Join

_COLORS = 8
_TIMES, _MOST = 4, 6  # sorting adds a little, and a square would give 16


def _milliseconds(ranks: int) -> float:
    joins = [Join("world/1", rank, ranks, split=(rank % _COLORS, -rank)) for rank in range(ranks)]
    rendezvous = Rendezvous()
    gc.collect()
    start = time.process_time()
    *_, replies = (rendezvous.join(join.rank, join) for join in joins)
    seconds = time.process_time() - start
    if any(replies[rank].rank != (ranks - 1 - rank) // _COLORS for rank in range(ranks)):
        raise Failed("a split has put its members in the wrong order")
    return 1000 * seconds


def measure(stand: Stand) -> Iterator[Figure]:
    ranks = stand.size(8192, 256)
    many, few = ([_milliseconds(count) for _ in range(9)] for count in (ranks, ranks // _TIMES))
    name, beside = f"a split of {ranks:,} ranks, in the coordinator", f"{ranks // _TIMES:,} ranks"
    yield Figure(name, "ms", many, beside, few, f"at most {_MOST}", ratio(many, few) <= _MOST)
