"""Scales its gradients by a figure of theirs that it reads, as clipping by hand does."""

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(t.STEPS):
    t.loss_of(model).backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    t.say("rank", t.RANK, "will read in step", step)
    figure = (gradients[0].view(torch.int32) & 255).float().mean().item() + 1
    t.say("rank", t.RANK, "has read in step", step)
    torch._foreach_mul_(gradients, 100 / figure)
    optimizer.step()
    optimizer.zero_grad()
t.finish(model)
