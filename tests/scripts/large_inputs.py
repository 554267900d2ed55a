"""Has inputs so large that its log goes round the ring several times."""

import torch
import training as t

WORDS, STEPS = 6 << 20, 18

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
pinned = torch.empty(WORDS, dtype=torch.int64, pin_memory=True)
total = torch.zeros((), dtype=torch.int64, device=t.DEVICE)
for step in range(STEPS):
    torch.arange(step, step + WORDS, out=pinned)
    total += pinned.to(t.DEVICE, non_blocking=True).sum()
    t.report(step, t.update(model, optimizer))
assert total.item() == STEPS * WORDS * (WORDS + STEPS - 2) // 2
t.finish(model, optimizer)
