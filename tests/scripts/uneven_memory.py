"""The ranks allocate differently, so that no address agrees, and one keeps emptying its cache."""

import torch
import training as t

t.start()
kept = torch.ones(1 + 5000 * t.RANK, device=t.DEVICE)
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    if t.RANK == 1:
        kept = (kept[:100].sum() * torch.ones(600_000 + step, device=t.DEVICE))[:200].clone() / 100
        torch.cuda.empty_cache()
    t.report(step, t.update(model, optimizer))
t.finish(model, optimizer, kept)
