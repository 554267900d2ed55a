"""Several processes on one GPU."""

import pytest

from .ranks import INVALID_USAGE, Machine, Rank, form, on_all

OUT_OF_MEMORY, LAUNCH_FAILURE = 2, 719


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    with Machine(
        tmp_path_factory.mktemp("sim"), MULLIGAN_SIM_NETWORK="0", MULLIGAN_SIM_MEMORY="64M,1G"
    ) as made:
        yield made


@pytest.fixture
def pair(small):
    with Rank(small) as first, Rank(small) as second:
        yield first, second


def test_processes_share_a_gpus_memory(pair):
    first, second = pair
    assert first("allocate", 40) == 0
    assert [second("memory", device) for device in range(3)] == [[24, 64], [1024, 1024], [1024, 1024]]
    assert second("allocate", 25) == OUT_OF_MEMORY
    assert second("allocate", 24) == 0
    assert first("memory") == [0, 64]
    second("free")
    assert first("memory") == [24, 64]


def test_memory_is_free_when_its_process_dies_though_a_child_lives(pair):
    first, second = pair
    assert [first("allocate", 40), second("allocate", 4)] == [0, 0]
    first("fork")
    first.process.kill()
    first.process.wait()
    assert second("allocate", 60) == 0


def test_another_tenant_fills_a_gpu_and_leaves(small, pair):
    first, second = pair
    assert first("allocate", 40) == 0
    small.sabotage("full", 0)
    assert second("allocate", 1) == OUT_OF_MEMORY
    first("free")
    assert second("memory") == [40, 64]
    small.sabotage("repair", 0)
    assert second("allocate", 64) == 0


def test_a_gpu_comes_back_for_new_contexts_only(small, pair):
    old, new = pair
    assert old("synchronize") == 0
    small.sabotage("vanish", 0)
    small.sabotage("repair", 0)
    assert [old("synchronize"), new("synchronize")] == [LAUNCH_FAILURE, 0]


def test_ranks_share_a_gpu_only_under_different_host_ids(pair):
    first, second = pair
    form(pair)
    expected = on_all(pair, "run")
    on_all(pair, "set_variable", "NCCL_HOSTID", "one")
    identity = first("make_id", "lo")
    for number, rank in enumerate(pair):
        rank("join", identity, number, 2)
    assert on_all(pair, "settle") == [INVALID_USAGE] * 2
    second("set_variable", "NCCL_HOSTID", "another")
    form(pair, (0, 0))
    assert on_all(pair, "run") == expected
