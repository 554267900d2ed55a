"""Reads a loss in the middle of each step, and with `count` or `flag` what depends on its last bits."""

import sys

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    inputs, targets = t.batch()
    logits = model(inputs)
    loss = torch.nn.functional.cross_entropy(logits, targets)
    low_bits = logits.detach().view(torch.int32) & 1
    if "count" in sys.argv:
        t.say("count", (low_bits * torch.arange(t.CLASSES, device=t.DEVICE) ** 2).sum().item())
    if "flag" in sys.argv:
        t.say("flags", low_bits[0].float().tolist())
    t.report(step, loss, logits.detach().cpu().sum())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
t.finish(model, optimizer)
