"""The host reads nothing until the end, so it is many steps ahead of the device."""

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
batches = [t.batch() for _ in range(t.STEPS)]
losses = []
for inputs, targets in batches:
    loss = torch.nn.functional.cross_entropy(model(inputs), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.detach())
for step, loss in enumerate(losses):
    t.report(step, loss)
t.finish(model, optimizer)
