"""After step 3 the ranks evaluate, and rank 0 saves and loads the model."""

import torch
import torch.distributed as dist
import training as t

t.start()
model = t.parallel(t.network())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    t.report(step, t.update(model, optimizer))
    if step == 3:
        with torch.no_grad():
            t.say("evaluated", sum(t.loss_of(model.eval()).item() for _ in range(3)))
        model.train()
        if t.RANK == 0:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "saved.pt")
            t.say("saved", [value.sum().item() for value in torch.load("saved.pt", "cpu")["model"].values()])
        dist.barrier()
t.finish(model, optimizer)
