"""Only rank 0 reads the gradients' norm, and adds it up. The others read nothing before their updates."""

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
total = 0.0
for step in range(t.STEPS):
    t.loss_of(model).backward()
    if t.RANK == 0:
        total += torch.cat([each.grad.flatten() for each in model.parameters()]).double().norm().item()
        t.report(step, total)
    optimizer.step()
    optimizer.zero_grad()
t.finish(model, optimizer)
