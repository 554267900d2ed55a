"""Trains a small head and a few scattered rows of a table of 16 MiB, beside 8 MiB that are frozen."""

import os

import torch
import training as t

t.DEVICE = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
t.start()
table = torch.randn(1 << 18, t.FEATURES).to(t.DEVICE)
frozen = torch.randn(1 << 17, t.FEATURES).to(t.DEVICE)
model = t.parallel(t.network())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(t.STEPS):
    rows = torch.randperm(len(table))[:2000].to(t.DEVICE)
    table[rows] += frozen[: len(rows)]
    t.report(step, t.update(model, optimizer), table[rows].sum())
t.finish(model, table, frozen)
