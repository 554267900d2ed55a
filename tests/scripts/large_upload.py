"""Begins by uploading a frozen table of as many MiB as the argument says."""

import sys

import torch
import training as t

t.start()
network = t.network()
table = torch.arange(int(sys.argv[1]) << 18, dtype=torch.float32).to(t.DEVICE)
network.table = torch.nn.Parameter(table, requires_grad=False)
model = t.parallel(network, init_sync=False)
optimizer = torch.optim.AdamW(network[-1].parameters(), lr=0.01)
for step in range(t.STEPS):
    t.report(step, t.update(model, optimizer), table[-1 - step])
t.finish(optimizer)
