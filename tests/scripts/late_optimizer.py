"""Two optimizers, of which the second begins late, and weights that are clamped on every rank."""

import torch
import training as t

t.start()
network = t.network()
model = t.parallel(network)
optimizers = [torch.optim.AdamW(layer.parameters(), lr=0.01) for layer in (network[0], network[-1])]
torch.full((1 << 16,), t.RANK + 1.0, device=t.DEVICE)  # what the second's state will be made in
for step in range(t.STEPS):
    loss = t.loss_of(model)
    loss.backward()
    optimizers[step >= 3 and step % 2].step()
    model.zero_grad()
    network[0].bias.data.clamp_(-0.1, 0.1)
    t.report(step, loss)
t.finish(model, *optimizers)
