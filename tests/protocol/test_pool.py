"""Places for a snapshot's chunks."""

import itertools
import random

from mulligan.protocol.points import Block, Point
from mulligan.protocol.pool import ON_DISK, arrange


def test_new_chunks_overlap_nothing_that_is_kept_and_respect_the_cap():
    dice, kept = random.Random(0), []
    spilled = 0
    for _ in range(300):
        sizes = [dice.randint(1, 100) for _ in range(dice.randint(1, 20))]
        places = arrange(sizes, kept, memory=1500)
        kept.append(Point(saved=tuple(Block(0, size) for size in sizes), places=tuple(places)))
        spans = sorted(
            (at, at + c.bytes) for each in kept for at, c in zip(each.places, each.saved, strict=True)
        )
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
        assert all(end <= 1500 or ON_DISK <= start < ON_DISK + 6000 for start, end in spans)
        spilled += spans[-1][0] >= ON_DISK
        kept = kept[-dice.randint(1, 2) :]
    assert 0 < spilled < 300
