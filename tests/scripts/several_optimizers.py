"""Two optimizers step one after the other on one backward pass."""

import torch
import training as t

t.start()
network = t.network()
model = t.parallel(network)
optimizers = (
    torch.optim.SGD(network[0].parameters(), lr=0.1, momentum=0.9),
    torch.optim.Adam(network[-1].parameters()),
)
for step in range(t.STEPS):
    loss = t.loss_of(model)
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()
    t.report(step, loss)
t.finish(model, *optimizers)
