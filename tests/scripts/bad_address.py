"""In step 4 the last rank uses memory that it has given back."""

import torch
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    if (step, t.RANK) == (4, t.RANKS - 1):
        gone = torch.ones(8 << 20, device=t.DEVICE)
        storage = torch._C._construct_storage_from_data_pointer(gone.data_ptr(), t.DEVICE, gone.nbytes)
        del gone
        torch.cuda.empty_cache()
        t.say(torch.empty(0, device=t.DEVICE).set_(storage).sum().item())
    t.report(step, t.update(model, optimizer))
t.finish(model, optimizer)
