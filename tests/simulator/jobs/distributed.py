"""Runs the example on two ranks in several ways, in one pair of processes, then other distributed parts."""

import contextlib
import io
import json
import os
import runpy
import sys
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

example, store = sys.argv[1:]
rank = int(os.environ["RANK"])


def train(*arguments):
    output = io.StringIO()
    sys.argv = [example, "--steps", "4", *arguments]
    with contextlib.redirect_stdout(output), mock.patch.multiple(dist, **keep_the_group):
        runpy.run_path(example, run_name="__main__")
    return [line.split()[-1] for line in output.getvalue().splitlines()]


def synchronized_batch_norm():
    torch.manual_seed(0)
    whole, weights = torch.randn(6, 3, 4, requires_grad=True), torch.randn(6, 3, 4)
    reference, synchronized = nn.BatchNorm1d(3), nn.SyncBatchNorm(3).cuda()
    (reference(whole) * weights).sum().backward()
    part = whole.detach()[rank::2].cuda().requires_grad_()
    (synchronized(part) * weights[rank::2].cuda()).sum().backward()
    errors = (part.grad.cpu() - whole.grad[rank::2], synchronized.running_var.cpu() - reference.running_var)
    return [error.abs().max().item() for error in errors]


torch.cuda.set_device(rank)
dist.init_process_group("cpu:gloo,cuda:nccl", f"file://{store}", rank=rank, world_size=2)
keep_the_group = {"init_process_group": mock.DEFAULT, "destroy_process_group": mock.DEFAULT}
results = {
    "cpu": train("--dropout", "0", "--device", "cpu"),
    "ddp": train("--dropout", "0"),
    "fsdp": train("--dropout", "0", "--shard", "2"),
    "bf16": train("--dropout", "0", "--bf16"),
    "dropout": train(),
    "dropout again": train(),
    "batch norm": synchronized_batch_norm(),
}
dist.destroy_process_group()
print(json.dumps(results))
