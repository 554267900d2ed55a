"""Activations are computed again in the backward pass, dropout included."""

import torch
import training as t
from torch.utils.checkpoint import checkpoint


class Recomputed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = t.network()

    def forward(self, inputs):
        return checkpoint(self.inner, inputs, use_reentrant=False)


t.start()
model = t.parallel(Recomputed())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    t.report(step, t.update(model, optimizer))
t.finish(model, optimizer)
