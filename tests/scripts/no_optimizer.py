"""Gradient descent by hand, with no torch.optim."""

import torch
import training as t

t.start()
model = t.parallel(t.network())
for step in range(t.STEPS):
    loss = t.loss_of(model)
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad
            parameter.grad = None
    t.report(step, loss)
t.finish(model)
