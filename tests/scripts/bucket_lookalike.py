"""While DDP rebuilds its bucket, another thread makes a tensor of the same size, which the script keeps."""

import threading

import torch
import training as t
from torch.utils._python_dispatch import TorchDispatchMode


def allocate():
    kept.append(torch.ones(sum(each.numel() for each in model.parameters()), device=t.DEVICE))


class Interruption(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.c10d.broadcast_.default and not kept:  # of the buckets' new order
            (thread := threading.Thread(target=allocate)).start()
            thread.join()
        return operator(*args, **(kwargs or {}))


t.start()
model, kept = t.parallel(t.network()), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(t.STEPS):
    if step == 1:
        with Interruption():
            assert model.reducer._rebuild_buckets()
    t.report(step, t.update(model, optimizer))
t.finish(model, kept[0])
