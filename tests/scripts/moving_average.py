"""A second copy of the weights, averaged outside the optimizer."""

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
average = torch.optim.swa_utils.AveragedModel(
    model.module, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
)
for step in range(t.STEPS):
    loss = t.update(model, optimizer)
    average.update_parameters(model.module)
    t.report(step, loss)
t.finish(model, optimizer, average)
