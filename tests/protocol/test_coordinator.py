"""A real coordinator, with trainers and a clock that the test moves."""

import asyncio
import contextlib
import signal
import time
from types import SimpleNamespace

import pytest
from mulligan._native import lib

from mulligan.coordinator.coordinator import Coordinator
from mulligan.coordinator.nodes import Nodes
from mulligan.job.journal import Journal
from mulligan.job.settings import Settings
from mulligan.protocol import messages, orders
from mulligan.protocol.cluster_messages import RankStats
from mulligan.protocol.points import Count, RecoveryPoints
from mulligan.protocol.trainer import Trainer


class Process(Trainer):
    collectives, has_saved = 0, None

    def send(self, message):
        pass

    def counts(self):
        return {each.name: Count(2, self.collectives, 0, each.rank) for each in self.communicators.values()}

    def latest_collectives(self, _):
        return {}

    def take_timings(self):
        return ()


class Node:
    """It answers questions about its hosts, and no others."""

    name, lag, was_told, is_running, snapshot_memory, snapshot_disk = "", 0.0, False, True, 2**30, 0

    def __init__(self):
        self.members, self.working = [], set()

    def order(self, order):
        if isinstance(order, orders.Remove):
            self.members = [each for each in self.members if each.number != order.number]

    async def ask(self, order):
        if isinstance(order, orders.MeasureHost):
            return orders.HostActivity(order.number in self.working)
        return orders.Stacks(()) if isinstance(order, orders.ReadStacks) else await asyncio.Future()


class Job(Coordinator):
    def __init__(self, settings, journal):
        self.node, self.now, self.checkpoints = Node(), time.monotonic(), []
        super().__init__(settings, journal, Nodes(self.node), gpus=2)
        self._monitoring.cancel()

    def attach(self, pid, rank, **origin):
        process = Process(pid, self.node, pid, [rank], 2**20)
        process.shared, process.origin = RankStats(), orders.Origin(**origin)
        process.shared.comms[1] = SimpleNamespace(timeout_ms=120_000, error=0)
        process.rank, process.world_size, process.is_named = rank, 2, True
        self.node.members.append(process)
        self.admit(process, orders.PersistedRankState(RecoveryPoints()))
        return process

    def join(self, name, *processes):
        for each in processes:
            self.hear(each, 0, messages.Join(name, each.rank, 2, slot=1))
        return processes

    async def let_pass(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self._monitor.look(self.now)
            await asyncio.sleep(0)

    def events(self, name):
        return [entry for entry in self._journal.entries() if entry["event"] == name]


@pytest.fixture
def play(tmp_path, monkeypatch):
    def play(scenario, **flags):
        async def run():
            job = Job(Settings(tmp_path, ("true",), **flags), journal)
            for module in ("joins", "checkpointing.checkpointer"):
                clock = SimpleNamespace(monotonic=lambda: job.now)
                monkeypatch.setattr(f"mulligan.coordinator.{module}.time", clock)
            await scenario(job)

        with contextlib.closing(Journal(tmp_path / "journal")) as journal:
            asyncio.run(run())

    return play


@pytest.mark.parametrize(("status", "is_timed_out"), [(signal.SIGKILL, False), (1 << 8, True)])
def test_a_wait_for_a_dead_rank_is_ended_unless_that_may_be_rewound(play, status, is_timed_out):
    async def scenario(job):
        first, second = job.join("world", job.attach(1, 0), job.attach(2, 1))
        job._checkpointer.continue_from(3)
        first.collectives, first.shared.activity = 1, lib.MG_BUSY
        await job.let_pass(3)
        job.hear(second, 0, orders.Ended(status, False))
        await job.let_pass(3)
        assert bool(job.events("timeout")) == bool(first.unreplayable) == is_timed_out

    play(scenario)


@pytest.mark.parametrize("at_update", [True, False])
@pytest.mark.parametrize("is_on_host", [True, False])
def test_a_gate_does_not_wait_for_ever_for_a_gpu_that_waits_for_a_host(play, at_update, is_on_host):
    """That host may be waiting for the rank that is held, as when the two are to make a communicator."""

    async def scenario(job):
        held, awaited, busy = job.attach(1, 0), job.attach(2, 1), job.attach(3, 2)
        for slot, pair in enumerate([(held, awaited), (awaited, busy)], 1):
            for rank, each in enumerate(pair):
                each.shared.comms[slot] = SimpleNamespace(timeout_ms=120_000, error=0)
                job.hear(each, 0, messages.Join(f"pair {slot}", rank, 2, slot=slot))
        busy.collectives, busy.shared.activity = 1, lib.MG_BUSY
        awaited.shared.activity = lib.MG_WAITING if is_on_host else lib.MG_BUSY
        sent = []
        held.send = sent.append
        job.hear(held, 0, messages.Arrival(held.counts(), 1, 0, at_update))
        await job.let_pass(15)
        assert any(isinstance(each, messages.GateReply) for each in sent) == is_on_host

    play(scenario)


async def fail_an_attempt(job):
    for each in job.join("first", job.attach(1, 0), job.attach(2, 1)):
        job.hear(each, 0, orders.Ended(1 << 8, False))
    await job.let_pass(1)
    assert not job.node.members


def test_a_restart_is_noticed_if_its_ranks_pass_for_helpers_at_first(play):
    async def scenario(job):
        await fail_an_attempt(job)
        again = job.attach(3, 0, inherits_rank=True), job.attach(4, 1, inherits_rank=True)
        assert all(each.is_helper for each in again)
        job.join("second", *again)
        assert [each["ranks"] for each in job.events("restarted")] == [[0, 1]]

    play(scenario)


def test_a_rank_that_is_late_after_a_restart_is_not_taken_for_the_one_that_exited(play):
    async def scenario(job):
        await fail_an_attempt(job)
        job.join("second", job.attach(3, 0))
        await job.let_pass(200)
        (waiting,) = job.events("waiting")
        assert waiting["reason"].endswith("rank 1 to join a new communicator of 2")
        assert not job.events("timeout")

    play(scenario)


def test_ranks_with_no_communicator_yet_may_wait_for_one_that_works(play):
    async def scenario(job):
        job.attach(1, 0)
        job.attach(2, 1)
        job.node.working = {1}
        await job.let_pass(200)
        assert not job.events("host_stall")
        job.node.working = set()
        await job.let_pass(200)
        assert [each["ranks"] for each in job.events("host_stall")] == [[0, 1]]

    play(scenario)


@pytest.mark.parametrize("has_rank", [True, False])
def test_checkpoints_go_on_while_only_a_helper_trains(play, monkeypatch, has_rank):
    monkeypatch.setattr("mulligan.coordinator.checkpointing.checkpointer._TICK_SECONDS", 0)

    async def scenario(job):
        job._checkpointer._begin_periodic = lambda: job.checkpoints.append(job.now)
        if has_rank:
            job.attach(1, 0).shared.steps_logged = 1
        helper = job.attach(2, 0, inherits_rank=True)
        await job.let_pass(100)
        assert helper.is_helper and not job.checkpoints
        helper.shared.steps_logged, helper.updates.update_time = 1, job.now
        await job.let_pass(3)
        assert job.checkpoints

    play(scenario, checkpoint_every=100)
