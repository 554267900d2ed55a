"""Dropout, a scheduler, a gradient scaler and every global generator. $EXPORT is what it continues from.

`fsdp` shards the model, and `fused` has the optimizer skip on the device. With `waits`, the host reads the
loss before it steps the scheduler. With `evaluates`, it is held in an evaluation after its fifth batch.
$DIES names a rank and a batch, in which it is killed before it steps the scheduler.
"""

import os
import random
import signal
import sys

import numpy
import torch
import torch.distributed.checkpoint as dcp
import training as t
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

t.start()
torch.manual_seed(t.RANK // 2)
network = t.network()
model = fully_shard(network) if "fsdp" in sys.argv else t.parallel(network)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused="fused" in sys.argv)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=20)
scaler = torch.amp.GradScaler(init_scale=256, growth_interval=2)
for seed in random.seed, numpy.random.seed, torch.manual_seed:
    seed(t.RANK + 1)

first = 0
if path := os.environ.get("EXPORT"):
    if path.endswith(".dcp"):
        saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        saved |= {"scheduler": scheduler.state_dict(), "scaler": scaler.state_dict()}
        saved |= dict.fromkeys(("step", "skipped_steps", "scheduler_lag", "random"))
        dcp.load(saved, checkpoint_id=path)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    else:
        saved = torch.load(path)
        network.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    scheduler.load_state_dict(saved["scheduler"])
    for _ in range(saved["scheduler_lag"][0]):
        scheduler.step()
    scaler.load_state_dict(saved["scaler"])
    own = saved["random"][t.RANK]
    random.setstate(own["python"])
    numpy.random.set_state(own["numpy"])
    torch.set_rng_state(own["cpu"])
    torch.cuda.set_rng_state(own["cuda"])
    first = saved["step"] + saved["skipped_steps"]

batches = [t.host_batch() for _ in range(t.STEPS)]
for step in range(first, t.STEPS):
    inputs, targets = batches[step]
    noise = random.gauss(0, 1) + numpy.random.randn() + (torch.randn(()) if step in (0, 6) else 0)
    with torch.autocast("cuda", torch.float16):
        loss = torch.nn.functional.cross_entropy(model((inputs + noise).to(t.DEVICE)), targets.to(t.DEVICE))
    scaler.scale(loss * (1e9 if step == 2 else 1)).backward()
    scaler.step(optimizer)
    if "waits" in sys.argv:
        (loss + 1).item()
    if os.environ.get("DIES") == f"{t.RANK} {step}":
        os.kill(os.getpid(), signal.SIGKILL)
    scaler.update()
    scheduler.step()
    optimizer.zero_grad()
    if "evaluates" in sys.argv and step == 4:
        t.say("evaluating", (loss + 1).item())
    t.report(step, "rank", t.RANK, loss, scaler.get_scale(), scheduler.get_last_lr())
tensors = [*network.parameters(), *(each["exp_avg"] for each in optimizer.state.values())]
t.finish(*(each.full_tensor() if "fsdp" in sys.argv else each for each in tensors))
