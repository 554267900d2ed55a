"""`fully_shard`. `hybrid` shards within pairs of ranks, and replicates across the pairs."""

import layout
import torch
import training as t
from layout import WORDS
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

layout.start()
shape = (t.RANKS // 2, 2) if "hybrid" in WORDS else (t.RANKS,)
options = {"mesh": init_device_mesh("cuda", shape, mesh_dim_names=("copy", "shard")[-len(shape) :])}
if "bf16" in WORDS:
    options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
if "offload" in WORDS:
    options["offload_policy"] = CPUOffloadPolicy()
model = layout.blocks()
if "frozen" in WORDS:
    model[0].requires_grad_(False)
layout.checkpoint(model)
for module in (*model, model):
    fully_shard(module, reshard_after_forward="gradients" not in WORDS, **options)
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=0.01)
for step, (inputs, targets) in enumerate(layout.batches(t.RANK)):
    loss = layout.loss_of(model(inputs), targets)
    loss.backward()
    if "clip" in WORDS:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad(set_to_none="zero" not in WORDS)
    t.report(step, loss)
layout.finish(optimizer)
