"""From a seed to a training script, the flags to run it under, and its faults."""

import math
import random
from dataclasses import dataclass

from tests.soak.loops import ordinary, unusual
from tests.soak.loops.optimizers import custom_optimizer
from tests.soak.loops.script import Script, weighted
from tests.soak.loops.unusual import KIB, MIB

_SMALL = "--copy-budget 16KiB --log-budget 4MiB --snapshot-memory 8MiB --snapshot-disk 2GiB"
# With the copy budget. Each serves a hundred seeds in a row, so that they can share a job.
_FLAGS = (
    (_SMALL, 16 * KIB),
    (_SMALL, 16 * KIB),
    (f"{_SMALL} --snapshot-every 2", 16 * KIB),
    (f"{_SMALL} --no-validate", 16 * KIB),
    ("", 4 * MIB),
)
_CALLS = 160  # about as many as a step has. A larger number strikes its last.


@dataclass(frozen=True)
class Loop:
    text: str
    ranks: int
    faults: list
    fast_steps: list
    """Those whose faults must not need a snapshot."""


def flags_of(seed):
    return _FLAGS[seed // 100 % len(_FLAGS)][0]


def _draw_unusual(chance, copy_budget):
    """Few at a time, because one that needs the slow source hides the others."""
    choices, drawn = unusual.OF_GRADIENTS | unusual.OF_UPDATES | unusual.OTHERS, []
    if copy_budget >= MIB:  # a large bucket is in a segment of its own
        del choices[unusual.table_of_addresses]
    for _ in range(chance.choice((1, 1, 1, 2, 3))):
        drawn.append(weighted(chance, choices))
        del choices[drawn[-1]]
    return drawn


def _write(script, drawn):
    if unusual.OF_GRADIENTS.keys() & drawn:
        script.traits.add("uses gradients")
    if script.copy_budget < MIB:  # or cuBLAS's workspaces alone would fill --snapshot-memory
        script.add("environment", 'os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":16:8"')
        script.add("environment", 'os.environ["CUBLASLT_WORKSPACE_SIZE"] = "128"')
    ordinary.network(script)
    if drawn and script.maybe(0.15):
        unusual.flat_weights(script)
    if drawn and script.maybe(0.15):
        custom_optimizer(script)
    ordinary.parallel(script)
    ordinary.optimizers(script)
    ordinary.passes(script)
    chosen = drawn + script.chance.sample(ordinary.HABITS, script.pick(1, 2, 3))
    script.chance.shuffle(chosen)
    for ingredient in chosen:
        ingredient(script)
    ordinary.zero_grad(script)


def _faults(script, is_ordinary):
    """By step: one at any call of the job, and one near each kind of odd thing that the loop does."""
    chance, odd, faults = script.chance, script.odd_step, {}

    def add(step, place, kinds=("kill", "sticky")):
        rank = script.odd_rank if script.maybe(0.7) else chance.randrange(script.ranks)
        kind = script.pick(*kinds)
        # An illegal access that shows during a validation fails it, and only snapshots are left.
        if is_ordinary and kind == "sticky" and place not in ("phase=forward", "phase=backward"):
            kind = "kill"
        faults[step] = f"{kind}:rank={rank},step={step},{place}"

    def any_call(share=1):
        return f"call={math.ceil(share * chance.randint(1, _CALLS))}"

    if "in" in script.exposed or (is_ordinary and script.ranks > 2):
        add(odd, script.pick("phase=optimizer", "phase=optimizer", "call=9999"))
    if "after" in script.exposed or not faults:
        add(odd + 1, script.pick("phase=forward" if is_ordinary else any_call(0.5), "phase=backward"))
    step = script.pick(*sorted(set(range(script.steps)) - faults.keys()))
    add(step, any_call(), ("kill", "sticky", *["nccl"] * (script.ranks > 1)))
    # After a recovery from a snapshot, the next step has no just-in-time point to go wrong from.
    if {"in", "after"} <= set(script.exposed) and script.maybe(0.7):
        del faults[script.pick(odd, odd + 1)]
    return dict(sorted(faults.items()))


def _fast_steps(script, faults):
    """Of an ordinary loop. In step 1 a peer may have no point yet."""
    # Without `zero_grad`, nothing proves that memory which stays allocated is dead.
    if "clears by hand" in script.traits:
        return []
    can_skip_updates = script.ranks > 2 and "update writes gradients" not in script.traits
    in_updates = {step for step, fault in faults.items() if "call=" in fault or "optimizer" in fault}
    excused = set() if can_skip_updates else {each for step in in_updates for each in (step, step + 1)}
    return [step for step in faults if step > 1 and step not in excused]


def generate(seed, steps=6, kernels_vary=False):
    flags, copy_budget = _FLAGS[seed // 100 % len(_FLAGS)]
    chance, is_ordinary = random.Random(seed), seed % 5 == 0
    drawn = [] if is_ordinary else _draw_unusual(chance, copy_budget)
    # A rank skips an update only if two others agree on its result.
    ranks = weighted(chance, {1: bool(drawn), 2: 10, 3: 10 if unusual.OF_UPDATES.keys() & drawn else 3})
    script = Script(chance, ranks, copy_budget, steps)
    if kernels_vary:
        script.traits.add("varying")
    _write(script, drawn)
    by_step = _faults(script, is_ordinary)
    faults, fast_steps = list(by_step.values()), _fast_steps(script, by_step) if is_ordinary else []
    if not is_ordinary and script.maybe(0.08):
        faults.append(f"kill:rank={chance.randrange(ranks)},phase=recovery")
    words = f"mulligan run --sim-gpus {script.ranks} {flags}", *(f"--inject {fault}" for fault in faults)
    command = " \\\n    ".join([*words, f"-- torchrun --nproc-per-node {script.ranks} loop_{seed}.py"])
    text = f'"""Loop {seed}. With and without the faults, it must print the same.\n\n{command}\n"""\n\n'
    return Loop(text + script.text(), script.ranks, faults, fast_steps)
