"""One process on two GPUs: `DataParallel`, or with `split` half of the model on each."""

import sys

import torch
import training as t
from torch import nn


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = t.network(), nn.Linear(t.CLASSES, t.CLASSES).to("cuda:1")

    def forward(self, inputs):
        return self.second(self.first(inputs).t().to("cuda:1").t()).to("cuda:0")


t.start()
model = Split() if "split" in sys.argv else nn.DataParallel(t.network(), [0, 1])
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    t.report(step, t.update(model, optimizer))
t.finish(model, optimizer)
