"""Automatic intervals."""

import math

import pytest

from mulligan.job.intervals import BUDGET, Interval


def failing_every(seconds, times, interval=None, start=0):
    interval = interval or Interval(start)
    for count in range(1, times + 1):
        interval.note_failure(start + count * seconds)
    return interval, start + times * seconds


def test_it_is_the_interval_that_wastes_least():
    interval, now = failing_every(100_000, 5)
    best = min(range(100, 2000), key=lambda seconds: 2 / (seconds + 2) + (seconds + 2) / 2 / 100_000)
    assert interval.seconds(2, now) == pytest.approx(best, abs=1)


def test_it_follows_a_rate_that_rises_and_falls():
    interval, now = failing_every(100_000, 10)
    calm = interval.seconds(0.1, now)
    interval, now = failing_every(4000, 4, interval, now)
    assert interval.seconds(0.1, now) == pytest.approx(calm / math.sqrt(25), rel=0.01)
    assert interval.seconds(0.1, now + 300_000) > calm


def test_no_failure_rate_makes_it_overspend():
    interval, now = failing_every(1, 10)
    assert 3 / interval.seconds(3, now) <= BUDGET
