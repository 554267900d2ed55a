"""In the middle of each forward pass it reads counts that no replay repeats, and only logs them."""

import torch
import training as t


def log_counts(module, inputs, output):
    is_odd = output.detach().view(torch.int32) & 1
    t.say("counts", is_odd.sum().item(), is_odd.float().sum().item())


t.start()
model = t.network()
model[0].register_forward_hook(log_counts)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    t.report(step, t.update(model, optimizer))
t.finish(model)
