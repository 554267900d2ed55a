"""Which GPUs a new proxy's driver is shown."""

from mulligan.agent.standbys import Setup
from mulligan.host.binding import Binding
from mulligan.job import device_numbers


def test_lost_gpus_are_left_out_and_broken_ones_come_last():
    variables = device_numbers.variables("abcd", broken="ab", lost="b")
    assert variables["CUDA_VISIBLE_DEVICES"] == "c,d,a"
    assert device_numbers.ordinals(variables, 6) == [2, -1, 0, 1, 6, 6]


def test_a_standby_with_no_driver_fits_any_gpus_even_under_a_preload():
    before, after = (
        Setup({"LD_PRELOAD": "libtcmalloc.so", **device_numbers.variables(uuids)}, {}, Binding())
        for uuids in ("ab", "cb")
    )
    assert before.key(has_driver=False) == after.key(has_driver=False)
    assert before.key(has_driver=True) != after.key(has_driver=True)
