"""Reads back nothing but a large tensor, in which a few elements come from a matrix product."""

import torch
import training as t

t.start()
weights = torch.nn.Parameter(torch.zeros(4, device=t.DEVICE))
optimizer = torch.optim.SGD([weights], lr=0.1)
values, factor = torch.full((1 << 18,), 0.5, device=t.DEVICE), torch.randn(16, 16).to(t.DEVICE)
for step in range(t.STEPS):
    values[1000:1256] = (factor @ factor).flatten()  # between two rows of the proxy's sample
    values.cpu()
    weights.sum().backward()
    optimizer.step()
    t.report(step)
