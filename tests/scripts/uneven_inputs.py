"""Rank 0 runs out of data three steps early, and shadows the others' collectives."""

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
with model.join():
    for step in range(t.STEPS - 3 * (t.RANK == 0)):
        t.report(step, t.update(model, optimizer))
t.finish(model, optimizer)
