"""Only the last layer trains. With `nudged`, the script changes a frozen weight in step 3."""

import sys

import torch
import training as t

t.start()
network = t.network(torch.nn.Linear(32, 4096), torch.nn.Linear(4096, 32))
network[:-1].requires_grad_(False)
model = t.parallel(network)
optimizer = torch.optim.AdamW(network[-1].parameters(), lr=0.01)
for step in range(t.STEPS):
    if "nudged" in sys.argv and step == 3:
        network[0].weight.mul_(0.5)
    t.report(step, t.update(model, optimizer))
t.finish(model, optimizer)
