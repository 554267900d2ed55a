"""Which communicators outlive a fault."""

import itertools

import pytest

from mulligan.coordinator.recovery.sparing import Sparing
from mulligan.protocol.points import Count

NAMES = {0: ["all", "left"], 1: ["all", "left"], 2: ["all", "right"], 3: ["all", "right"]}
SENT, RECEIVED = 7, 2**64 - 7


def test_only_those_with_no_lost_member_are_spared():
    assert Sparing(NAMES, [3]).spared == {0: {"left"}, 1: {"left"}}
    assert not Sparing(NAMES, [0, 3]).spared


@pytest.mark.parametrize(
    ("first", "second", "is_kept"),
    [
        (Count(2, 5, SENT), Count(2, 5, RECEIVED), True),
        (Count(2, 5, 0), Count(2, 4, 0), False),
        (Count(2, 5, SENT), Count(2, 5, 0), False),
        (Count(2, 5, 0), None, False),
    ],
)
def test_one_is_kept_if_it_is_sound_on_all_and_every_call_has_its_partners(first, second, is_kept):
    for early, late in itertools.permutations(enumerate({"left": c} if c else {} for c in (first, second))):
        sparing = Sparing(NAMES, [3])
        assert sparing.hear(*early) == sparing.hear(*early) == sparing.hear(2, {}) == {}
        assert sparing.hear(*late) == dict.fromkeys((0, 1), {"left"} if is_kept else set())
