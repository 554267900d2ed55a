"""Computes a NaN in step 4: in a figure that is only printed, or else in the `loss` or the `gradient`."""

import sys

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    loss, is_bad = t.loss_of(model), (step, t.RANK) == (4, 0)
    if is_bad and "loss" in sys.argv:
        loss = loss * (-loss).log()
    if is_bad and "gradient" in sys.argv:
        loss = loss + (0 * loss).sqrt()
    figure = (-loss).log() if is_bad and len(sys.argv) == 1 else 0
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    t.report(step, loss, figure)
t.finish(model, optimizer)
