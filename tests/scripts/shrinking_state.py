"""Holds a large tensor for a few steps, lets it go, and then holds another."""

import torch
import training as t

t.start()
model = t.network()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(16):
    if step in (0, 4, 10):
        table = torch.arange(1 if step == 4 else 3 << 20, dtype=torch.float32, device=t.DEVICE)
    table += step
    t.report(step, t.update(model, optimizer))
t.finish(model, optimizer, table)
