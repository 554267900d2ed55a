"""`torch.distributed.pipelining` in two stages, or four with `deep`. `tensor` splits each stage in two.

The ranks that are left over make replicas: with DDP, or with `fully_shard` if the stages are split.
"""

import layout
import torch
import training as t
from layout import WORDS
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

LENGTH = 8

layout.start()
depth, width = 4 if "deep" in WORDS else 2, 2 if "tensor" in WORDS else 1
copies = t.RANKS // depth // width
mesh = init_device_mesh(
    "cuda", (depth, copies, 1, width), mesh_dim_names=("stage", "data", "shard", "tensor")
)
place = mesh["stage"].get_local_rank()
rounds = 2 if "interleaved" in WORDS else 1
models = list(layout.blocks(depth * rounds)[place::depth])
for index, model in enumerate(models):
    if width > 1:
        parallelize_module(model, mesh["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if "sharded" in WORDS:
        fully_shard(model, mesh=mesh["data"])
    elif copies > 1 and width > 1:
        fully_shard(model, mesh=mesh["data", "shard"])
    elif copies > 1:
        models[index] = DistributedDataParallel(model, process_group=mesh["data"].get_group())
# Without examples, the stages find their shapes by a trial run, which DDP does not survive.
example = torch.empty(t.BATCH // depth, LENGTH, layout.WIDTH, device=t.DEVICE, requires_grad=True)
shapes = () if "infer" in WORDS else (example, example)
group = mesh["stage"].get_group()
stages = [
    pipelining.PipelineStage(model, place + index * depth, depth * rounds, t.DEVICE, *shapes, group=group)
    for index, model in enumerate(models)
]
if "interleaved" in WORDS:
    schedule = pipelining.ScheduleInterleaved1F1B(stages, depth, layout.loss_of)
else:
    kind = pipelining.Schedule1F1B if "1f1b" in WORDS else pipelining.ScheduleGPipe
    schedule = kind(stages[0], depth, layout.loss_of)
parameters = [parameter for model in models for parameter in model.parameters()]
optimizer = torch.optim.AdamW(parameters, lr=0.01, foreach=width == 1)
for step, (inputs, targets) in enumerate(layout.batches(mesh["data"].get_local_rank(), LENGTH)):
    losses = []
    if place == 0:
        schedule.step(inputs.requires_grad_())
    elif place == depth - 1:
        schedule.step(target=targets, losses=losses)
    else:
        schedule.step()
    if "clip" in WORDS:
        torch.nn.utils.clip_grad_norm_(parameters, 0.1)
    optimizer.step()
    optimizer.zero_grad(set_to_none="zero" not in WORDS)
    t.report(step, *losses)
layout.finish(optimizer)
