"""Ends before its last step, as a script does that runs out of host memory or that has a bug."""

import os
import signal
import sys

import torch
import training as t

t.start()
model = t.network()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS - 1):
    t.report(step, t.update(model, optimizer))
if sys.argv[1] == "kill":
    os.kill(os.getpid(), signal.SIGKILL)
os._exit(3)
