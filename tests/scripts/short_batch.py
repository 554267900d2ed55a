"""One batch is shorter than the others, so its products have shapes that no earlier step had."""

import torch
import training as t

t.start()
model = t.parallel(t.network(torch.nn.BatchNorm1d(32)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    t.BATCH = 11 if step == 4 else 16
    t.report(step, t.update(model, optimizer))
t.finish(model, optimizer)
