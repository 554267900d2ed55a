"""Hybrid FSDP as libraries use it: accumulation, loss scaling, kept outputs and a gathered state."""

import layout
import torch
import training as t
from layout import WORDS
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

layout.start()
mesh = init_device_mesh("cuda", (t.RANKS // 2, 2), mesh_dim_names=("copy", "shard"))
model = layout.blocks()
model.append(torch.nn.Linear(layout.WIDTH, 67, device=t.DEVICE))  # so that shards need padding
if "fsdp1" in WORDS:
    model = FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy([layout.Block]),
        sharding_strategy=ShardingStrategy.HYBRID_SHARD,
        device_mesh=mesh,
        use_orig_params=True,
    )
else:
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
scaler = ShardedGradScaler(enabled="fsdp1" in WORDS)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused="fsdp1" not in WORDS)
for step in range(t.STEPS):
    optimizer.zero_grad(set_to_none="zero" not in WORDS)
    for _ in range(2):
        inputs, targets = t.batch()
        logits = model(inputs)
        loss = torch.nn.functional.cross_entropy(logits, targets % 67)
        scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    t.report(step, loss)
t.finish(*get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)).values())
