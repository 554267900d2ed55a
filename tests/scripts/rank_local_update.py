"""In step 4 rank 1 changes its gradients, so it cannot take that update from a replica."""

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    loss = t.loss_of(model)
    loss.backward()
    if (step, t.RANK) == (4, 1):
        next(model.parameters()).grad.neg_()
    optimizer.step()
    optimizer.zero_grad()
    t.report(step, loss)
t.finish(model, optimizer)
