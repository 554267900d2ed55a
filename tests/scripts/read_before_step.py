"""The loss is read before the step, and the gradients are cleared after the forward pass."""

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    loss = t.loss_of(model)
    optimizer.zero_grad()
    loss.backward()
    t.report(step, loss)
    optimizer.step()
t.finish(model, optimizer)
