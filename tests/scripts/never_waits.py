"""PyTorch is told to raise if anything in a step waits for the GPU."""

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    inputs, targets = t.batch()
    torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")  # DDP makes its buckets again first
    loss = torch.nn.functional.cross_entropy(model(inputs), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 2:
        try:
            loss.item()
        except RuntimeError as error:
            t.say(str(error).splitlines()[0])
    torch.cuda.set_sync_debug_mode("default")
    t.report(step, loss)
t.finish(model, optimizer)
