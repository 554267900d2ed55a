"""Downloads sums over all ranks, in every way in which a large download could meet another copy."""

import torch
import torch.distributed as dist
import training as t

BYTES, SMALL = (9 << 20) + 7, 1000

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
pattern = (torch.arange(BYTES) % 61).to(torch.uint8)
pinned, reused = (torch.zeros(BYTES, dtype=torch.uint8, pin_memory=True) for _ in range(2))
on_device, values = pattern.to(t.DEVICE), torch.empty(BYTES, dtype=torch.uint8, device=t.DEVICE)
zeros, uploaded = torch.zeros_like(values), torch.empty_like(values)
for step in range(t.STEPS):
    expected = (pattern + step) * t.RANKS
    torch.add(on_device, step, out=values)
    reused.fill_(step)
    dist.all_reduce(values)
    pinned[:SMALL].copy_(zeros[:SMALL], non_blocking=True)
    pinned[:-1].copy_(values[1:], non_blocking=True)
    uploaded.copy_(reused, non_blocking=True)
    reused.copy_(values, non_blocking=True)
    torch.cuda.synchronize()
    assert torch.equal(pinned[:-1], expected[1:]) and torch.equal(reused, expected)
    assert torch.equal(values.cpu(), expected)
    pinned.fill_(255)
    t.report(step, t.update(model, optimizer))
    assert pinned.min() == 255, "a replay has delivered a download again"
    assert uploaded.min() == uploaded.max() == step, "the log has taken an upload's bytes too late"
t.finish(model, optimizer)
