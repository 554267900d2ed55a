"""Sets the libraries' variables after it has started, and one of NCCL's after its first use of the GPU."""

import os

import torch
import training as t

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:2"
torch.ones(1, device=t.DEVICE)
os.environ["NCCL_ALGO"] = "Ring"
t.start()
model = t.parallel(t.network())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(4):
    t.report(step, t.update(model, optimizer))
t.finish(model)
