"""Reads nothing until its last step is over, or with `total` reads the loss after one more kernel."""

import sys

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer, total = torch.optim.AdamW(model.parameters(), lr=0.01), 0
for step in range(t.STEPS if "total" in sys.argv else 50):
    loss = t.update(model, optimizer)
    total += loss.detach()
    if "total" in sys.argv:
        t.report(step, loss)
t.finish(model, optimizer)
