"""Every step depends on the last one's outputs, which validation must notice."""

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
previous = torch.zeros(t.BATCH, t.CLASSES, device=t.DEVICE)
for step in range(t.STEPS):
    inputs, targets = t.batch()
    logits = model(inputs)
    loss = torch.nn.functional.cross_entropy(logits + previous, targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    previous = logits.detach()
    t.report(step, loss)
t.finish(model, optimizer)
