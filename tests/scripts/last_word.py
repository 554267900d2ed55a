"""Rank 1 reads its weights only after rank 0 has exited."""

import sys

import torch
import torch.distributed as dist
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(4):
    t.report(step, t.update(model, optimizer))
dist.destroy_process_group()
if t.RANK == 1:
    sys.stdout.write("rank 0 has left\n")
    t.say([parameter.sum().item() for parameter in model.parameters()])
