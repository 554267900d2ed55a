"""Has a buffer of as many MiB as the argument says, all of which changes in every step.

With a second argument, it also uploads a batch in every step, from a pinned block of that many MiB, and
in the end downloads into that. It does not end for as long as there is a file `stay`.
"""

import sys
import time
from pathlib import Path

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
words = (int(sys.argv[1]) << 18) + 3
state = torch.arange(words, dtype=torch.int32, device=t.DEVICE)
pinned = torch.zeros(int(sys.argv[2]) << 18, dtype=torch.int32, pin_memory=True) if sys.argv[2:] else None
for step in range(t.STEPS):
    if pinned is not None:  # across its middle, or from its end
        batch = pinned[len(pinned) // 2 - (1 << 18) :][: 1 << 19] if step % 2 else pinned[-(1 << 19) :]
        state[: len(batch)] += batch.fill_(step).to(t.DEVICE, non_blocking=True)
    state += 1
    t.report(step, t.update(model, optimizer), state[:: 1 << 10].sum())
if pinned is not None:
    middle = pinned[len(pinned) // 2 - (1 << 18) :][: 1 << 19]
    assert torch.equal(middle.copy_(state[: 1 << 19]), state[: 1 << 19].cpu())
    assert middle.sum() == state[: 1 << 19].sum().item()
t.finish(model, optimizer, state[:: 1 << 10])
while Path("stay").exists():
    time.sleep(0.005)
