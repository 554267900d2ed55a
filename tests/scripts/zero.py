"""ZeRO: each rank keeps a part of the optimizer's state, and the step communicates."""

import torch
import training as t
from torch.distributed.optim import ZeroRedundancyOptimizer

t.start()
model = t.parallel(t.network())
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
for step in range(t.STEPS):
    t.report(step, t.update(model, optimizer))
t.finish(model, optimizer.optim)
