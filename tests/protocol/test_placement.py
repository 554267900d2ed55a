"""Which GPUs a resumed job gets."""

import pytest

from mulligan.agent.gpu_allocator import assign_gpus, order_gpus
from mulligan.errors import MulliganError


def gpus(*indices, model="H100"):
    return dict.fromkeys(indices, model)


def test_gpus_keep_their_indices_and_a_failed_one_is_the_last_choice():
    assert assign_gpus(gpus(0, 1), gpus(0, 1, 2), suspects=[]) == {0: 0, 1: 1}
    assert assign_gpus(gpus(0, 1), gpus(0, 1, 2), suspects=[0]) == {0: 2, 1: 1}
    assert assign_gpus(gpus(0, 1), gpus(0, 1), suspects=[0]) == {0: 0, 1: 1}
    assert assign_gpus(gpus(4, 5), gpus(0, 4), suspects=[]) == {4: 4, 5: 0}


def test_too_few_gpus_or_another_model_is_refused():
    with pytest.raises(MulliganError, match="needs 2 GPUs, and 1 healthy"):
        assign_gpus(gpus(0, 1), gpus(0), [])
    with pytest.raises(MulliganError, match="for a H100, and none is left among: A100"):
        assign_gpus(gpus(0), gpus(0, model="A100"), [])


def test_a_trainers_device_numbers_stay_and_name_only_healthy_gpus():
    assert order_gpus([0, 1, 2, 3], {1: 1}, healthy=[1, 2]) == [2, 1]
    assert order_gpus([0, 1], {0: 1}, healthy=[0, 1, 2]) == [1, 0]
    with pytest.raises(MulliganError, match="must see 2 healthy GPUs"):
        order_gpus([0, 1], {1: 0}, healthy=[0])
