"""The passes run inside the step, as under Lightning. With `lbfgs` they run several times."""

import sys

import torch
import torch.distributed as dist
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


def closure():
    optimizer.zero_grad()
    loss = t.loss_of(model)
    loss.backward()
    if "lbfgs" in sys.argv:  # its line search must take the same path on every rank
        loss = loss.detach()
        dist.all_reduce(loss)
    return loss


if "lbfgs" in sys.argv:
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.05, max_iter=2, history_size=2)
for step in range(t.STEPS):
    t.report(step, optimizer.step(closure))
t.finish(model, optimizer)
