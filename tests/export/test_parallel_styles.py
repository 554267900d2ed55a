"""Shards and partitions come out as the whole state that PyTorch itself gathers."""

import os
import subprocess
import sys

import pytest
import torch

from tests.export.host import assert_same, export
from tests.harness.cluster import ROOT, TIMEOUT


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    command = [sys.executable, "-m", "tests.export.parallel_job", folder]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=ROOT, env=environment, timeout=TIMEOUT, check=True)
    ranks = [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(4)]
    return {
        style: ({r: own[style][0] for r, own in enumerate(ranks)}, ranks[0][style][1]) for style in ranks[0]
    }


@pytest.mark.parametrize(
    "style",
    [
        "fsdp",
        "fsdp left gathered",
        "hsdp",
        "tensor parallel",
        "fsdp and tensor parallel",
        "first fsdp",
        "first fsdp with original parameters",
        "zero",
        "first fsdp loaded as fsdp and tensor parallel",
        "fsdp loaded as hsdp",
    ],
)
def test_the_ranks_make_one_state(job, style):
    ranks, expected = job[style]
    assert_same(export(ranks), expected | {"notes": []})


def test_one_rank_gives_its_own_shards(job):
    ranks, expected = job["fsdp"]
    exported = export({3: ranks[3]})
    assert_same(exported["model"]["0.weight"], expected["model"]["0.weight"][9:])
    assert_same(exported["optimizer"]["state"][2]["exp_avg"], torch.empty(0, 10))
    assert "shards" in exported["notes"][0]


@pytest.mark.parametrize("style", ["fsdp", "first fsdp"])
def test_shards_with_a_hole_are_not_joined(job, style):
    ranks, _ = job[style]
    exported = export({rank: ranks[rank] for rank in (0, 1, 3)})
    assert exported.keys() == {"ranks", "notes"} and "do not cover" in exported["notes"][0]
