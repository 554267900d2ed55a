"""Who is a rank and who only helps, as the processes of a job attach, communicate, train and exit."""

from types import SimpleNamespace

import pytest

from mulligan.coordinator.ranks import Ranks
from mulligan.protocol import messages
from mulligan.protocol.cluster_messages import RankStats
from mulligan.protocol.gate import GateState
from mulligan.protocol.orders import Origin, PersistedRankState
from mulligan.protocol.points import RecoveryPoints
from mulligan.protocol.trainer import Trainer, share_of


class Process(Trainer):
    send = counts = latest_collectives = take_timings = has_saved = None


class Job:
    """Processes are known by their pids."""

    def __init__(self):
        self.ranks, self.node = Ranks(GateState()), SimpleNamespace(members=[])

    def attach(self, pid, *ancestors, rank=None, of=2, **origin):
        process = Process(pid, self.node, pid, [0], 0)
        process.shared, process.origin = RankStats(), Origin(ancestors, **origin)
        if rank is not None:
            process.rank, process.world_size, process.is_named = rank, of, True
        self.node.members.append(process)
        self.ranks.add(process, PersistedRankState(RecoveryPoints()))
        self.ranks.assign_roles(process, may_become_rank=False)

    def join(self, *pids, name="world"):
        for rank, pid in enumerate(pids):
            if self.ranks.join(self.ranks[pid], 1, messages.Join(name, rank, len(pids))):
                self.ranks.assign_roles(self.ranks[pid], may_become_rank=True)

    def train(self, pid, steps=1):
        self.ranks[pid].shared.steps_logged = self.ranks[pid].shared.iterations_logged = steps
        self.ranks.assign_roles(self.ranks[pid], may_become_rank=True)

    def exit(self, *pids):
        for process in [self.ranks[pid] for pid in pids]:
            self.ranks.add_to_summary(process, {})
            self.ranks.remove(process)
            self.node.members.remove(process)

    @property
    def rank_by_pid(self):
        return {each.pid: each.rank for each in self.ranks.without_helpers}


@pytest.fixture
def job():
    return Job()


def test_a_child_that_trains_before_its_rank_has_communicated_is_a_helper(job):
    job.attach(1, rank=1)
    job.attach(2, 1, rank=1)
    job.train(2)
    assert job.rank_by_pid == {1: 1} and job.ranks[2].name == "helper process 2 of rank 1"
    job.exit(1)
    job.attach(3, rank=0)
    assert job.rank_by_pid == {3: 0} and job.ranks[2].name == "helper process 2"


@pytest.mark.parametrize("origin", [{"is_loader_worker": True}, {"rank": 1, "inherits_rank": True}])
def test_some_helpers_are_known_before_their_rank_has_come(job, origin):
    job.attach(2, 1, **origin)
    job.train(2)
    assert job.rank_by_pid == {}


def test_a_helper_that_came_first_gives_its_number_up_and_leaves_no_count(job):
    job.attach(2, 1)
    job.train(2, steps=100)
    job.exit(2)
    job.attach(3, 1)
    job.attach(1)
    job.train(1, steps=5)
    assert job.rank_by_pid == {1: 0}
    job.exit(3, 1)
    assert job.ranks.summary() == {"steps": 5, "ranks": [{"rank": 0, "calls": 0, "round_trips": 0}]}


@pytest.mark.parametrize("has_trained", [False, True])
def test_a_parent_that_has_used_the_gpu_and_then_spawns_the_ranks_is_a_helper(job, has_trained):
    job.attach(1)
    job.train(1, steps=has_trained)
    job.attach(2, 1)
    job.attach(3, 1)
    job.join(3, 2)
    job.train(2)
    job.train(3)
    assert job.rank_by_pid == {3: 0, 2: 1}


def test_so_is_one_that_spawns_a_single_rank(job):
    job.attach(1)
    job.attach(2, 1)
    job.train(2)
    assert job.rank_by_pid == {2: 0}


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
def test_a_rank_may_start_the_other_ranks(job, order):
    job.attach(1)
    job.attach(2, 1)
    job.join(*order)
    assert job.rank_by_pid == {pid: rank for rank, pid in enumerate(order)}


def test_children_with_a_communicator_of_their_own_are_helpers(job):
    job.attach(1, rank=0)
    job.attach(2, rank=1)
    job.join(1, 2)
    job.attach(3, 1, rank=0)
    job.attach(4, 1, rank=1)
    job.join(3, 4, name="inference")
    assert job.rank_by_pid == {1: 0, 2: 1} and job.ranks[4].helped is job.ranks[1]


@pytest.mark.parametrize("variables", [{}, {"rank": 0}])
def test_a_process_beside_the_ranks_is_a_helper(job, variables):
    job.attach(9, **variables)
    job.attach(1, rank=0)
    job.attach(2, rank=1)
    job.join(1, 2)
    assert job.rank_by_pid == {1: 0, 2: 1}


def test_processes_that_each_train_alone_are_ranks(job):
    for pid in (1, 2):
        job.attach(pid)
    for pid in (1, 2):
        job.train(pid)
    assert job.rank_by_pid == {1: 0, 2: 1}


def test_helpers_take_from_the_ranks_budget_only_what_they_need(job):
    job.attach(1, rank=0)
    for pid in range(2, 11):
        job.attach(pid, 1, rank=0)
        job.ranks[pid].updates.live_bytes = 1
    assert (share_of(job.ranks[1], 1000), share_of(job.ranks[2], 1000)) == (982, 100)
