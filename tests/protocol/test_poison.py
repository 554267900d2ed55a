"""Validation overlooks bytes that a step never wrote, and no others."""

from mulligan.protocol.points import Block
from mulligan.proxy.validation import is_merely_unwritten

TRUE = b"lossjunk"


def test_a_tail_that_lies_on_free_or_dead_memory_is_unwritten():
    assert is_merely_unwritten(100, TRUE, b"loss\xfe\xfe\xff\xff", [Block(106, 50)])


def test_a_changed_value_is_not():
    assert not is_merely_unwritten(100, TRUE, b"lose\xfe\xfe\xfe\xfe", [])


def test_a_copy_of_dead_memory_is_not():
    assert not is_merely_unwritten(100, TRUE, b"\xff\xff\xff\xffjunk", [Block(0, 100)])
