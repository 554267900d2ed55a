"""Writes to many weights straight after each update, which is when a snapshot is copying them."""

import torch
import training as t

t.start()
model = t.parallel(t.network(torch.nn.Linear(32, 32768), torch.nn.Linear(32768, 40), torch.nn.Linear(40, 32)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.001)
for step in range(t.STEPS):
    loss = t.update(model, optimizer)
    for parameter in reversed(list(model.parameters())):
        parameter.data.mul_(0.99)
    t.report(step, loss)
t.finish(model, optimizer)
