"""The weights shrink between steps, alike on all ranks: a replay from a replica would do it twice."""

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    loss = t.update(model, optimizer)
    for parameter in model.parameters():
        parameter.data.mul_(0.9)
    t.report(step, loss)
t.finish(model, optimizer)
