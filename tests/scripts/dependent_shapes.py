"""Shapes that depend on the data, which the host must read in the middle of the step."""

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    inputs, targets = t.batch()
    chosen = inputs[:, 0] > -0.5
    loss = torch.nn.functional.cross_entropy(model(inputs[chosen]), targets[chosen])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    t.report(step, loss, len(targets.unique()))
t.finish(model, optimizer)
