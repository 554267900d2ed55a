"""Only the last layer trains."""

import torch
import training as t

t.start()
network = t.network(torch.nn.Linear(32, 4096), torch.nn.Linear(4096, 32))
network[:-1].requires_grad_(False)
model = t.parallel(network)
optimizer = torch.optim.AdamW(network[-1].parameters(), lr=0.01)
for step in range(t.STEPS):
    t.report(step, t.update(model, optimizer))
t.finish(model, optimizer)
