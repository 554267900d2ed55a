"""In step 3 rank 0 alone calls a barrier. Rank 1 trains on, or with `idle` waits on its host."""

import sys
import threading

import torch
import torch.distributed as dist
import training as t

t.start(timeout=4)
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    if (step, t.RANK) == (3, 0):
        dist.barrier(async_op=True).wait() if "async" in sys.argv else dist.barrier()
    if (step, t.RANK) == (3, 1) and "idle" in sys.argv:
        threading.Event().wait()
    t.report(step, t.update(model, optimizer))
t.finish(model, optimizer)
