"""Enough weights for a snapshot of them to take a while."""

import torch
import training as t

t.start()
model = t.parallel(t.network(torch.nn.Linear(32, 32768), torch.nn.Linear(32768, 32)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.001)
for step in range(t.STEPS):
    t.report(step, t.update(model, optimizer))
t.finish(model, optimizer)
