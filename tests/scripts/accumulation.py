"""Three micro-batches a step, of which only the last communicates."""

import contextlib

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    for part in range(3):
        with model.no_sync() if part < 2 else contextlib.nullcontext():
            loss = t.loss_of(model) / 3
            loss.backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    t.report(step, loss)
t.finish(model, optimizer)
