"""One kernel makes the update, with a schedule and with gradients that live in DDP's buckets."""

import torch
import training as t

t.start()
model = t.parallel(t.network(), gradient_as_bucket_view=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
for step in range(t.STEPS):
    t.report(step, t.update(model, optimizer))
    schedule.step()
t.finish(model, optimizer)
