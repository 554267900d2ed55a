"""Which updates make one iteration, for loops as people write them. They run on the CPU."""

from itertools import islice

import pytest
import torch
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from mulligan.hooks.iterations import Iterations
from mulligan.hooks.shim import lib

STEPS = 12


def optimizers(count):
    return [SGD([torch.ones(2, requires_grad=True)], 0.1) for _ in range(count)]


def backward(*owners):
    sum(p.sum() for each in owners for group in each.param_groups for p in group["params"]).backward()


def train(optimizer):
    backward(optimizer)
    optimizer.step()


def one_backward(rule):
    both = optimizers(2)
    for step in range(STEPS):
        backward(*both)
        for index, optimizer in enumerate(both):
            if rule(index, step):
                optimizer.step()
        yield


def gan(rule):
    first, second = optimizers(2)
    for step in range(STEPS):
        if rule(0, step):
            train(first)
        if rule(1, step):
            train(second)
        yield


def inner_loop(rule):
    both = optimizers(2)
    for step in range(STEPS):
        for index, optimizer in enumerate(both):
            if rule(index, step):
                train(optimizer)
        yield


def inner_loop_in_another_order(rule):
    both = optimizers(2)[::-1]
    for step in range(STEPS):
        for optimizer in (each for index, each in enumerate(both) if rule(index, step)):
            train(optimizer)
        yield


def inner_loop_with_no_counter(rule):
    both, step = optimizers(2), 0
    while step < STEPS:
        for index, optimizer in enumerate(both):
            if rule(index, step):
                train(optimizer)
        step += 1
        yield


def in_backward():
    several = optimizers(4)
    for each in several:
        each.param_groups[0]["params"][0].register_post_accumulate_grad_hook(lambda _, each=each: each.step())
    for _ in range(STEPS):
        yield backward(*several)


def each_group_in_turn():
    optimizer = SGD([{"params": [torch.ones(2, requires_grad=True)]} for _ in range(3)], 0.1)
    groups = optimizer.param_groups
    for _ in range(STEPS):
        backward(optimizer)
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()
        optimizer.param_groups = groups
        yield


def without_autograd(is_remade):
    kept = optimizers(1)
    for _ in range(STEPS):
        kept += optimizers(is_remade)
        yield kept[-1].step()


def one_after_another(are_made_early):
    first, *rest = optimizers(1 + are_made_early)
    for _ in range(STEPS // 2):
        yield train(first)
    (second,) = rest or optimizers(1)
    for _ in range(STEPS // 2):
        yield train(second)


def each_model_in_turn():
    for optimizer in optimizers(3):
        for _ in range(STEPS // 3):
            yield train(optimizer)


def critic_loop():
    critic, generator = optimizers(2)
    for _step in range(STEPS):
        for _ in range(5):
            train(critic)
        yield train(generator)


def loop_in_a_helper():
    def train_twice(optimizer):
        for _ in range(2):
            train(optimizer)

    critic, generator = optimizers(2)
    while True:
        train(critic)
        yield train_twice(generator)


def real_then_fake():
    critic, generator = optimizers(2)
    for _step in range(STEPS):
        train(critic)
        train(critic)
        yield train(generator)


def lazy_regularization():
    critic, generator = optimizers(2)
    for step in range(STEPS):
        train(critic)
        if step % 4 == 0:
            train(critic)
        train(generator)
        if step % 2 == 0:
            train(generator)
        yield


def epochs(second_steps_first):
    """Each batch is an iteration."""
    model, other = optimizers(2)
    for _ in range(3):
        if second_steps_first:
            train(other)
        for batch in range(40):
            train(model)
            if batch < 39 or second_steps_first:
                yield
        if not second_steps_first:
            yield train(other)


def remainder():
    first, second = optimizers(2)
    for _ in range(3):
        for _ in range(3):
            train(first)
            yield train(second)
        train(first)
        yield train(second)


RULES = {
    "always": lambda index, step: True,
    "second every third": lambda index, step: not index or step % 3 == 0,
    "first every other": lambda index, step: index or step % 2 == 0,
    "second joins": lambda index, step: not index or step % 3 == 2,
    "first joins": lambda index, step: index or step % 3 == 2,
    "first stays": lambda index, step: index or step >= 3,
    "in turn": lambda index, step: index == step % 2,
    "second leaves": lambda index, step: not index or step < 5,
    "irregular": lambda index, step: not index or step in (0, 1, 4, 5, 7, 11),
}
LOOPS = [
    *(
        pytest.param(loop, [rule], id=f"{loop.__name__}: {name}")
        for loop in (one_backward, gan, inner_loop, inner_loop_in_another_order, inner_loop_with_no_counter)
        for name, rule in RULES.items()
        if (loop, name) != (inner_loop_with_no_counter, "in turn")  # which only a counter tells from "always"
    ),
    *((loop, [flag]) for loop in (without_autograd, one_after_another) for flag in (False, True)),
    *((loop, []) for loop in (in_backward, each_group_in_turn, each_model_in_turn)),
]


@pytest.fixture
def marks(monkeypatch):
    """Each update's iteration, whether it is the first, and its ending."""
    monkeypatch.setattr(Optimizer, "add_param_group", Optimizer.add_param_group)  # which puts it back
    iterations, marks = Iterations(), []
    iterations.install()
    with (
        register_optimizer_step_pre_hook(lambda optimizer, *_: iterations.begin(optimizer)),
        register_optimizer_step_post_hook(
            lambda *_: marks.append((iterations.number, iterations.is_first, iterations.end()))
        ),
    ):
        yield marks


def found_ends(marks):
    """The iterations' numbers, by the updates after which a checkpoint can be taken."""
    return {
        index: number
        for index, (number, _, ending) in enumerate(marks[:-1])
        if ending == lib.MG_END_CERTAIN or (ending == lib.MG_END_LIKELY and marks[index + 1][1])
    }


@pytest.mark.parametrize("loop", [critic_loop, loop_in_a_helper, real_then_fake, lazy_regularization])
def test_an_optimizer_may_step_several_times_in_an_iteration(marks, loop):
    true_ends = [len(marks) - 1 for _ in islice(loop(), STEPS)]
    # Only the first iteration shows that another update was to follow.
    ends = {index: number for index, number in found_ends(marks).items() if index > true_ends[0]}
    assert list(ends) == true_ends[1:-1]
    assert list(ends.values()) == list(range(marks[-1][0] - len(ends), marks[-1][0]))


@pytest.mark.parametrize(("loop", "arguments"), [(epochs, [False]), (epochs, [True]), (remainder, [])])
def test_an_epoch_is_not_taken_for_an_iteration(marks, loop, arguments):
    assert len(list(loop(*arguments))) == marks[-1][0] + 1


@pytest.mark.parametrize(("loop", "arguments"), LOOPS)
def test_a_checkpoint_can_only_be_taken_where_an_iteration_ends(marks, loop, arguments):
    true_ends = {end: step for step, end in enumerate([len(marks) - 1 for _ in loop(*arguments)])}
    ends = found_ends(marks)
    if loop is each_group_in_turn:  # until the second, nothing tells it from any other lone optimizer
        del ends[0], ends[1]
    if (loop, arguments) == (gan, [RULES["in turn"]]):  # until the third, its loop may be one over optimizers
        assert ends.pop(1) == 0
    assert ends.items() <= true_ends.items() and marks[-1][0] == STEPS - 1
    # An end is missed where an optimizer that was due does not step, or where another model takes over.
    most_missed = 4 if RULES["irregular"] in arguments else 3 if loop is one_after_another else 2
    assert len(ends) >= STEPS - 1 - most_missed


@pytest.mark.parametrize("loop", [one_backward, gan, inner_loop])
def test_the_end_of_a_regular_iteration_is_known_at_once(marks, loop):
    list(loop(RULES["always"]))
    pair = (True, lib.MG_END_PENDING), (False, lib.MG_END_CERTAIN)
    assert marks == [(step, *mark) for step in range(STEPS) for mark in pair]
