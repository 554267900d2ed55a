"""Rank 0 evaluates after every step, and the last rank is slow to load its data."""

import time

import torch
import training as t

t.start()
model = t.parallel(t.network(*(torch.nn.Linear(32, 32) for _ in range(3))))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    time.sleep(0.05 * (t.RANK == t.RANKS - 1))
    t.report(step, t.update(model, optimizer))
    with torch.no_grad():
        for _ in range(6 * (t.RANK == 0)):
            t.loss_of(getattr(model, "module", model))
t.finish(model, optimizer)
