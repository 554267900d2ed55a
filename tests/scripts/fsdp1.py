"""FullyShardedDataParallel. `hybrid` shards within pairs of ranks, and replicates across the pairs."""

import layout
import torch
import torch.distributed as dist
import training as t
from layout import WORDS
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

layout.start()
options = {}
if "hybrid" in WORDS:
    options["sharding_strategy"] = ShardingStrategy.HYBRID_SHARD
    if "groups" in WORDS:
        columns = [list(range(first, t.RANKS, 2)) for first in range(2)]
        options["process_group"] = dist.new_subgroups(2)[0], dist.new_subgroups_by_enumeration(columns)[0]
    else:
        options["device_mesh"] = init_device_mesh("cuda", (t.RANKS // 2, 2), mesh_dim_names=("copy", "shard"))
if "gradients" in WORDS:
    options["sharding_strategy"] = ShardingStrategy.SHARD_GRAD_OP
if "unsharded" in WORDS:
    options["sharding_strategy"] = ShardingStrategy.NO_SHARD
if "bf16" in WORDS:
    options["mixed_precision"] = MixedPrecision(torch.bfloat16, torch.bfloat16)
if "offload" in WORDS:
    options["cpu_offload"] = CPUOffload(offload_params=True)
network = layout.blocks()
if "frozen" in WORDS:
    network[0].requires_grad_(False)
layout.checkpoint(network)
model = FullyShardedDataParallel(
    network,
    auto_wrap_policy=ModuleWrapPolicy([layout.Block]),
    use_orig_params="original" in WORDS,
    device_id=t.DEVICE,
    **options,
)
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.01)
for step, (inputs, targets) in enumerate(layout.batches(t.RANK)):
    loss = layout.loss_of(model(inputs), targets)
    loss.backward()
    if "clip" in WORDS:
        model.clip_grad_norm_(0.1)
    optimizer.step()
    optimizer.zero_grad(set_to_none="zero" not in WORDS)
    t.report(step, loss)
layout.finish(optimizer)
