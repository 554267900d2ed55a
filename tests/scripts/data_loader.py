"""Forked workers, and a thread that pins their batches."""

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
batches = [t.host_batch() for _ in range(t.STEPS)]
loader = torch.utils.data.DataLoader(batches, batch_size=None, num_workers=2, pin_memory=True)
for step, batch in enumerate(loader):
    inputs, targets = (tensor.to(t.DEVICE, non_blocking=True) for tensor in batch)
    loss = torch.nn.functional.cross_entropy(model(inputs), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    t.report(step, loss)
t.finish(model, optimizer)
