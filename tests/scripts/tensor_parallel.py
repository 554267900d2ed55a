"""Tensor parallelism within pairs of ranks. More pairs are replicas, or shards with `sharded`."""

import layout
import torch
import torch.distributed as dist
import training as t
from layout import WORDS
from torch.distributed._composable.replicate import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

layout.start()
mesh = init_device_mesh("cuda", (t.RANKS // 2, 2), mesh_dim_names=("data", "tensor"))
model = layout.blocks()
for block in model:
    parallelize_module(block, mesh["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
layout.checkpoint(model)
if "sharded" in WORDS:
    fully_shard(model, mesh=mesh["data"])
elif "ddp" in WORDS:
    replicate(model, device_mesh=mesh["data"])
# Those that are split and those that are not cannot share one foreach call.
kinds = {}
for parameter in model.parameters():
    kinds.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
optimizer = torch.optim.AdamW([{"params": parameters} for parameters in kinds.values()], lr=0.01)
for step, (inputs, targets) in enumerate(layout.batches(mesh["data"].get_local_rank())):
    with layout.autocast():
        loss = layout.loss_of(model(inputs), targets)
    loss.backward()
    for parameter in model.parameters() if t.RANKS > 2 and not WORDS & {"sharded", "ddp"} else ():
        gradient = parameter.grad.to_local() if hasattr(parameter.grad, "to_local") else parameter.grad
        dist.all_reduce(gradient, dist.ReduceOp.AVG, mesh["data"].get_group())
    for parameters in kinds.values() if "clip" in WORDS else ():
        torch.nn.utils.clip_grad_norm_(parameters, 0.1)
    optimizer.step()
    optimizer.zero_grad(set_to_none="zero" not in WORDS)
    t.report(step, loss)
layout.finish(optimizer)
