"""From the step hooks, through the log and the catalog, to state dicts."""

import contextlib
from pathlib import Path

import pytest
import torch
from mulligan._native import lib

from mulligan.checkpoints.export.assembly import RankTensors
from mulligan.checkpoints.export.description import describe
from mulligan.errors import MulliganError
from mulligan.protocol.channel import Channel, trailer
from mulligan.proxy.updates import read_state
from tests.export.host import Memory, assert_same, export
from tests.harness.cluster import Cluster
from tests.harness.descriptors import open_files

JOB = Path(__file__).with_name("gpu_job.py")


@pytest.fixture(scope="module")
def cluster():
    with Cluster(gpus=2) as cluster:
        yield cluster


class Rank:
    """A trainer that is held after its last step, seen as the agent sees it."""

    def __init__(self, run, rank, stack):
        files = {name: link for link, name in open_files(run.rank(rank)["proxy_pid"]).items()}
        paths = [
            next(files[name] for name in files if word in name)
            for word in ("mulligan-channel", "mulligan-log", "mulligan-catalog")
        ]
        self.channel = Channel(*(stack.enter_context(path.open("r+b")).fileno() for path in paths))
        stack.callback(self.channel.close)
        self.tail = self.channel.fields.tail
        records = self.channel.records(self.channel.fields.previous_step_start, self.tail)
        *_, (mark, record) = (each for each in records if each[1].op == lib.MG_OP_update_end)
        self.state, self.mark_end = read_state(self.channel, mark), mark + record.size
        self.host_state = trailer(self.channel.record(self.mark_end, "host_state"))
        memory, self.expected = torch.load(run.folder / f"{rank}.pt", map_location="cpu", weights_only=False)
        self.memory = Memory(memory)

    def saved(self, position):
        passed = self.host_state if position > self.mark_end else b""
        return RankTensors(describe(self.state + passed, self.channel, position), self.memory.read)


@contextlib.contextmanager
def held(cluster, disturbance, ranks):
    run = cluster.start(JOB, disturbance, ranks=ranks, hold_after="saved")
    run.await_lines("saved")
    with contextlib.ExitStack() as stack:
        yield [Rank(run, rank, stack) for rank in range(ranks)]
    assert (result := run.wait()).succeeded, str(result)


def test_replicas_export_what_the_script_would_save(cluster):
    with held(cluster, "none", 2) as ranks:
        exported = export({number: rank.saved(rank.mark_end) for number, rank in enumerate(ranks)})
        assert exported.pop("random").keys() == {0, 1}
        assert_same(exported, ranks[0].expected | {"notes": [], "skipped_steps": 0})
        later = export({1: ranks[1].saved(ranks[1].tail)})
        assert_same(later["model"], ranks[1].expected["model"])
        assert "buffers may include later batches" in later["notes"][0]
        with pytest.raises(MulliganError, match="optimizer step"):
            describe(b"", ranks[0].channel, 0)


@pytest.mark.parametrize("disturbance", ["replace", "offload"])
def test_a_description_is_stale_once_its_memory_is_freed(cluster, disturbance):
    with held(cluster, disturbance, 1) as [rank]:
        assert export({0: rank.saved(rank.mark_end)})["notes"] == [
            "Missing, as a tensor that is not in GPU memory: on_host."
        ]
        rank.saved(rank.mark_end + rank.channel.record(rank.mark_end).size)
        with pytest.raises(MulliganError, match="freed or replaced"):
            rank.saved(rank.tail)
