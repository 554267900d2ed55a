"""Learns of a NaN from a flag: a `scaler`'s, an `assert`, a `skip` or else PyTorch's clipping."""

import sys

import torch
import training as t

t.start()
torch.nn.LazyLinear(1).cpu()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused="fused" in sys.argv)
scaler = torch.amp.GradScaler(init_scale=256, enabled="scaler" in sys.argv)
for step in range(t.STEPS):
    loss = t.loss_of(model) * (torch.nan if "own" in sys.argv and step == 4 else 1)
    if "assert" in sys.argv:
        assert torch.isfinite(loss)
    scaler.scale(loss).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1e6, error_if_nonfinite=len(sys.argv) == 1)
    if "skip" not in sys.argv or not norm.isnan().item():
        scaler.step(optimizer)
        scaler.update()
    optimizer.zero_grad()
    t.report(step, loss)
t.finish(model, optimizer)
