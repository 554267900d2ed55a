"""Activations go to pinned memory and come back, with no wait on the host between."""

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        t.report(step, t.update(model, optimizer))
t.finish(model, optimizer)
