"""Mixed precision. Every third batch overflows, and its step is skipped."""

import sys

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused="fused" in sys.argv)
scaler = torch.amp.GradScaler(init_scale=256, growth_interval=2)
for batch in range(t.STEPS * 3 // 2):
    with torch.autocast("cuda", torch.float16):
        loss = t.loss_of(model)
    scaler.scale(loss * (1e9 if batch % 3 == 2 else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    t.report(batch, loss, scaler.get_scale())
t.finish(model, optimizer)
