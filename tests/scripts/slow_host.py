"""Rank 1 is busy on its host for a while: before a step, and then between backward and the update."""

import sys
import time

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    time.sleep(float(sys.argv[1]) * ((step, t.RANK) == (3, 1)))
    loss = t.loss_of(model)
    loss.backward()
    time.sleep(float(sys.argv[1]) * ((step, t.RANK) == (5, 1)))
    optimizer.step()
    optimizer.zero_grad()
    t.report(step, loss)
t.finish(model, optimizer)
