"""Rank 2's GPU waits for rank 1, whose host waits for rank 0 to finish its update."""

import torch
import torch.distributed as dist
import training as t

t.start()
hosts, pair = dist.new_group([0, 1], backend="gloo"), dist.new_group([1, 2])
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    (loss := t.loss_of(model)).backward()
    if t.RANK == 1 and step == 2:
        dist.barrier(hosts)
    if t.RANK:
        dist.all_reduce(total := torch.ones(1, device=t.DEVICE), group=pair)
        total.item()
    optimizer.step()
    optimizer.zero_grad()
    t.report(step, loss, next(model.parameters()).sum())
    if t.RANK == 0 and step == 2:
        dist.barrier(hosts)
t.finish(model, optimizer)
