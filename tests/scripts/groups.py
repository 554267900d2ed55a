"""Four ranks in a square, with a group for each row and each column. Rows split the model."""

import os
import sys

import torch
import torch.distributed as dist
import training as t


def own_group(name, *parts):
    """Its communicator is made here, and has this name."""
    options = dist.ProcessGroupNCCL.Options()
    options.config.comm_name = name
    groups = [dist.new_group(part, pg_options=options) for part in parts]
    (own,) = (group for group, part in zip(groups, parts, strict=True) if t.RANK in part)
    dist.all_reduce(torch.zeros(1, device=t.DEVICE), group=own)
    return own


t.start()
os.environ["NCCL_COLLNET_ENABLE"] = "1"  # as Megatron does for its first group
column = own_group("column", [0, 2], [1, 3])
del os.environ["NCCL_COLLNET_ENABLE"]
row = own_group("row", [0, 1], [2, 3])
torch.manual_seed(t.RANK % 2)
model = t.parallel(t.network(), process_group=column)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(t.STEPS):
    loss = t.update(model, optimizer).detach()
    # Rank 1 comes to the row's next collective only after it has printed, and rank 0 before.
    is_late = t.RANK == 1 and "uneven" in sys.argv
    if is_late:
        t.report(step, loss)
    work = dist.all_reduce(total := loss.clone(), group=row, async_op=True)
    if not is_late:
        t.report(step, loss)
    work.wait()
    t.say("total", total.item())
t.finish(model, optimizer)
