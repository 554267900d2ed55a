"""Uploads large batches from pinned memory, which it refills as soon as it has seen each copy finish."""

import torch
import training as t

WORDS = (5 << 18) + 3

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
side, total = torch.cuda.Stream(), torch.zeros((), dtype=torch.int64, device=t.DEVICE)
expected = 0
for step in range(t.STEPS):
    if step % 3 == 0:  # a new allocation, as a rule at the address of the last
        pinned = None
        torch.accelerator.empty_host_cache()
        pinned = torch.empty(WORDS + 1 + (step << 18), dtype=torch.int32, pin_memory=True)[1 : WORDS + 1]
    torch.arange(step, step + WORDS, out=pinned)
    expected += pinned.sum().item()
    batch = pinned.to(t.DEVICE, non_blocking=True)
    side.wait_stream(torch.cuda.current_stream())
    side.synchronize()  # it learns from another stream that the copy is over
    pinned.fill_(-1)
    total += batch.sum()
    del batch
    t.report(step, t.update(model, optimizer))
    assert total.item() == expected
t.finish(model, optimizer, total)
