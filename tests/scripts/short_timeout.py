"""Once it is under way, the process group has a timeout of two seconds."""

from datetime import timedelta

import torch
import torch.distributed as dist
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    t.report(step, t.update(model, optimizer))
    if step == 2:
        dist.set_timeout(timedelta(seconds=2))
t.finish(model, optimizer)
