"""Schedulers, scalers and random state are those that the script itself would save at the end of the step."""

import copy
import random

import numpy
import pytest
import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim import lr_scheduler as schedulers

from mulligan.checkpoints.export.host_state import add_records
from mulligan.hooks.host_state import HostState
from mulligan.hooks.iterations import Iterations
from mulligan.hooks.read_backs import Graph
from tests.export.host import Host, assert_same, export


class Job(Host):
    """The hooks around one optimizer, with a list for the log."""

    def __init__(self, **settings):
        super().__init__()
        torch.manual_seed(0)
        self.model = nn.Linear(4, 4)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **settings)
        self.iterations, self.records = Iterations(), []
        self.hooks = HostState(self.describer, self.iterations, self._add, self.records.append)
        self.hooks.install()
        self.optimizer.register_step_post_hook(self._after_update)

    def _after_update(self, *_):
        self.iterations.begin(self.optimizer)
        self.iterations.end()
        self.saved = self.save(self.optimizer)
        self.records.clear()
        self.hooks.after_update(True)

    def backward(self, scaler=None, factor=1.0):
        self.optimizer.zero_grad()
        loss = self.model(torch.randn(4)).sum() * factor
        Graph.passes += 1
        (scaler.scale(loss) if scaler else loss).backward()

    def rank(self, is_over=False):
        description = copy.deepcopy(self.saved.description)
        add_records(description, b"", self.records, is_over, lambda at, size: self.catalog[at : at + size])
        return self.saved._replace(description=description)

    def export(self, is_over=False):
        return export({0: self.rank(is_over)})


@pytest.fixture(autouse=True)
def unwrapped():
    """Takes the hooks out of this process again."""
    family = [schedulers.LRScheduler, GradScaler]
    for kind in family:
        family += kind.__subclasses__()
    before = {kind: dict(vars(kind)) for kind in (*family, Optimizer)}
    yield
    for kind, attributes in before.items():
        for name in ("__init__", "step", "update", "load_state_dict", "__init_subclass__"):
            if name in attributes:
                setattr(kind, name, attributes[name])
            elif name in vars(kind):
                delattr(kind, name)


def sequence(optimizer):
    parts = schedulers.LinearLR(optimizer, 0.1, total_iters=2), schedulers.MultiStepLR(optimizer, [1, 1])
    return schedulers.SequentialLR(optimizer, list(parts), [2])


def subclass(optimizer):
    class Halving(schedulers.LRScheduler):
        def step(self):
            self.last_epoch += 1
            self.optimizer.param_groups[0]["weight_decay"] /= 2

    return Halving(optimizer)


SCHEDULERS = {
    "lambda": lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: 1 / (step + 1)),
    "one cycle": lambda optimizer: schedulers.OneCycleLR(optimizer, 0.1, total_steps=9),
    "restarts": lambda optimizer: schedulers.CosineAnnealingWarmRestarts(optimizer, 2),
    "sequence": sequence,
    "subclass": subclass,
}


@pytest.mark.parametrize(("kind", "rate"), [*((k, 0.1) for k in SCHEDULERS), ("lambda", torch.tensor(0.1))])
def test_a_scheduler_is_as_the_script_would_save_it(kind, rate):
    job = Job(lr=rate)
    scheduler = SCHEDULERS[kind](job.optimizer)
    for step in range(4):
        job.backward()
        job.optimizer.step()
        early, before = job.export(), copy.deepcopy((scheduler.state_dict(), job.optimizer.state_dict()))
        assert_same((early["scheduler"], early["optimizer"]), before)
        assert early["scheduler_lag"] == [2 if step else 0] and len(early["notes"]) == 1
        for _ in range(2):  # as accelerate does on two ranks
            scheduler.step()
        saved = job.export()
        assert_same(saved["scheduler"], scheduler.state_dict())
        assert_same(saved["optimizer"], job.optimizer.state_dict())
        assert (saved["scheduler_lag"], saved["notes"], "schedulers" in saved) == ([0], [], False)


@pytest.mark.filterwarnings("ignore:Detected call")
def test_a_scheduler_at_the_top_of_the_loop_belongs_to_the_next_step():
    job = Job()
    scheduler = schedulers.ExponentialLR(job.optimizer, 0.5)
    for step in range(4):
        scheduler.step()
        if step == 3:
            break
        job.backward()
        job.optimizer.step()
        expected = copy.deepcopy(scheduler.state_dict())
    saved = job.export()
    assert_same(saved["scheduler"], expected)
    assert (saved["scheduler_lag"], saved["notes"]) == ([0], [])


def test_a_scheduler_of_epochs_is_in_doubt_until_the_script_goes_on():
    job = Job()
    scheduler = schedulers.ReduceLROnPlateau(job.optimizer, patience=0)
    scheduler.table, scheduler.log = [0.5] * 2000, object()
    for epoch in range(2):
        for _ in range(3):
            job.backward()
            job.optimizer.step()
        assert "end of an epoch" in job.export()["notes"][0]
        assert "end of an epoch" not in " ".join(job.export(is_over=True)["notes"])
        scheduler.step(epoch + torch.rand(()))  # an evaluation may draw numbers
    saved = job.export()
    assert saved["optimizer"]["param_groups"][0]["lr"] == pytest.approx(1e-4)
    assert saved["scheduler"]["best"] == scheduler.best and "table" not in saved["scheduler"]
    assert ["table" in saved["notes"][0], "log" in saved["notes"][1]] == [True, True]
    assert_same(saved["random"][0]["cpu"], torch.get_rng_state())


def test_a_rank_whose_host_is_behind_gets_the_scheduler_of_another():
    job = Job()
    scheduler = schedulers.ExponentialLR(job.optimizer, 0.5)
    for _ in range(2):
        job.backward()
        job.optimizer.step()
        behind = job.rank()
        scheduler.step()
    saved = export({0: behind, 1: job.rank()})
    assert_same(saved["optimizer"], job.optimizer.state_dict())
    assert (saved["scheduler"], saved["scheduler_lag"], saved["notes"]) == (scheduler.state_dict(), [0], [])


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_is_updated_whether_or_not_the_host_has_got_there(fused):
    job = Job(fused=fused)
    scheduler, scaler = schedulers.StepLR(job.optimizer, 1), GradScaler("cpu", 3.0, 1.1, 0.3, 2)
    expected, skipped = None, 0
    for batch, overflows in enumerate([False, False, True, False, False, False, True, True, False]):
        job.backward(scaler, torch.inf if overflows else 1.0)
        scaler.step(job.optimizer)
        early = job.export()
        scaler.update(7.3 if batch == 4 else None)
        scheduler.step()
        if overflows and not fused:  # no update, so the export is still of the step before
            skipped += 1
        else:
            expected = copy.deepcopy((scaler.state_dict(), scheduler.state_dict(), skipped))
        saved = job.export()
        assert_same((saved["scaler"], saved["scheduler"], saved["skipped_steps"]), expected)
        assert batch == 4 or early["scaler"] == saved["scaler"]


def test_random_state_is_logged_only_while_it_changes():
    job, sizes = Job(), []
    draws = random.random, lambda: random.gauss(0, 1), numpy.random.randn, lambda: torch.rand(1)
    for draw in (*draws, *[dict] * 2):
        for _ in range(2):  # the second normal number comes from a cache
            draw()
            job.optimizer.step()
            own, (name, key, *rest) = job.export()["random"][0], numpy.random.get_state()
            assert own["python"] == random.getstate() and own["numpy"] == (name, key.tolist(), *rest)
            assert_same(own["cpu"], torch.get_rng_state())
            sizes.append(len(job.records[0]))
    assert sizes[0] > 10_000 and sizes[-1] < 400


def test_a_job_that_loaded_its_state_says_what_its_step_counts():
    job = Job()
    job.optimizer.load_state_dict(job.optimizer.state_dict())
    job.optimizer.step()
    assert "counts from the start of this job" in job.export()["notes"][0]


def test_a_scheduler_that_cannot_be_read_costs_the_script_nothing():
    job = Job()
    scheduler = schedulers.StepLR(job.optimizer, 1)
    scheduler.cycle = [cycle := []]
    cycle.append(cycle)
    job.optimizer.step()
    scheduler.step()
    saved = job.export()
    assert "scheduler" not in saved and "RecursionError" in saved["notes"][0] and saved["model"]
