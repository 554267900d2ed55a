"""Trains on the lines of its standard input, and kills a helper that has used the GPU."""

import os
import subprocess
import sys

import torch
import training as t

t.start()
model = t.network()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step, scale in enumerate(iter(lambda: os.read(0, 2), b"")):
    t.report(step, t.update(model, optimizer) * int(scale))
    sys.stdout.flush()
allocate = "ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1))"
helper = subprocess.run([sys.executable, "-c", f"import ctypes, os; {allocate}; os.kill(os.getpid(), 9)"])
t.say("helper", helper.returncode)
t.finish(model, optimizer)
