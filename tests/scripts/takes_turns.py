"""Waits after each step for a file `go-STEP` or `go`, so a snapshot has all the time that it needs.

With `large`, it also waits at the start of an update for as long as there is a file `stay`.

`at_once`: it does not wait. `large`: some weights take several chunks, and some of those never change.
`sharded`: under FSDP. `reads_gradients`: after the update, and only then lets go of them.
`unscanned`: one weight is a double, and no loss is read before the last.
`fragile`: the loss of step 5 is a NaN if the first weight, which nothing trains, has changed.
"""

import sys
import time
from pathlib import Path

import torch
import training as t
from torch import nn

WORDS = sys.argv[1:]


def stay(*_):
    while Path("stay").exists():
        time.sleep(0.005)


t.start()
table = nn.Embedding(3 << 15, 32)  # three chunks, of which only the first is ever looked up
frozen = nn.Linear(32, 40000).requires_grad_(False)
model = t.network(frozen, nn.Linear(40000, 32)) if "large" in WORDS else t.network()
extra = [table.to(t.DEVICE).weight] if "large" in WORDS else []
if "unscanned" in WORDS:
    extra.append(torch.ones(1, dtype=torch.double, device=t.DEVICE, requires_grad=True))
if "sharded" in WORDS:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model)
fragile = [torch.ones(8, device=t.DEVICE, requires_grad=True)] if "fragile" in WORDS else []
optimizer = torch.optim.SGD([*fragile, *model.parameters(), *extra], lr=0.01)
if "large" in WORDS:
    optimizer.register_step_pre_hook(stay)
total = torch.zeros((), device=t.DEVICE)
for step in range(t.STEPS):
    inputs, targets = t.batch()
    logits = model(inputs + table(targets)[:, : t.FEATURES] if "large" in WORDS else inputs)
    loss = nn.functional.cross_entropy(logits, targets)
    if fragile and step == 5:
        loss = loss * (1.0 - 2.0 * (fragile[0] != 1).any()).sqrt()
    loss.backward()
    optimizer.step()
    if "reads_gradients" in WORDS:
        total += sum(each.grad.sum() for each in model.parameters() if each.requires_grad)
    optimizer.zero_grad()
    t.report(step, *([] if "unscanned" in WORDS and step < t.STEPS - 1 else [loss]))
    while "at_once" not in WORDS and not (Path("go").exists() or Path(f"go-{step}").exists()):
        time.sleep(0.005)
t.say("total", total.item())
t.finish(*(each.to_local() if "sharded" in WORDS else each for each in model.parameters()), *extra)
