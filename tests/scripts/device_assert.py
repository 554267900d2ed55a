"""In step 4 the last rank has a class that does not exist."""

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    inputs, targets = t.batch()
    if (step, t.RANK) == (4, t.RANKS - 1):
        targets += t.CLASSES
    loss = torch.nn.functional.cross_entropy(model(inputs), targets)
    t.report(step, loss)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
t.finish(model, optimizer)
