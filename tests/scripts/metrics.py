"""Sums that stay on the device over many steps, and are reduced now and then."""

import torch
import torch.distributed as dist
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
total, seen = torch.zeros((), device=t.DEVICE), torch.zeros(3, dtype=torch.uint8, device=t.DEVICE)
for step in range(t.STEPS):
    total += t.update(model, optimizer).detach()
    seen += 1
    if step % 4 == 3:
        overall = total.clone()
        dist.all_reduce(overall)
        t.report(step, overall, seen.tolist())
t.finish(model, optimizer, total)
