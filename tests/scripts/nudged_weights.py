"""In step 4 the last rank changes one of its weights, as a fault might. With `update`, inside the update."""

import sys

import torch
import training as t


def nudge(*_):
    if (step, t.RANK) == (4, t.RANKS - 1):
        next(model.parameters()).data.mul_(0.5)


t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
if "update" in sys.argv:
    optimizer.register_step_post_hook(nudge)
for step in range(t.STEPS):
    if "update" not in sys.argv:
        nudge()
    loss = t.update(model, optimizer)
    t.report(step, loss, (loss.detach().view(torch.int32) & 0xFFFF))
t.finish(model, optimizer)
