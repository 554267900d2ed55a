"""The usual loop, with the loss read after the step."""

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    t.report(step, t.update(model, optimizer))
t.finish(model, optimizer)
