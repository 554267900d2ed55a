"""Every step first tries a size that no GPU has, and catches the error."""

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    try:
        torch.empty(1 << 39, dtype=torch.uint8, device=t.DEVICE)
    except torch.OutOfMemoryError:
        t.say("out of memory")
    t.report(step, t.update(model, optimizer))
t.finish(model, optimizer)
