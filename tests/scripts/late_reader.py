"""The outputs look dead after the step, but on one step in four they are read."""

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    inputs, targets = t.batch()
    logits = model(inputs)
    torch.nn.functional.cross_entropy(logits, targets).backward()
    optimizer.step()
    optimizer.zero_grad()
    t.report(step, logits.sum() if step % 4 == 3 else "")
t.finish(model, optimizer)
