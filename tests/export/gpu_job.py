"""Trains, then saves its state dicts and its live device memory, and disturbs its state if asked to."""

import ctypes
import gc
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

DEVICE_TO_HOST = 2
rank, disturbance = int(os.environ.get("RANK", 0)), sys.argv[1]
torch.cuda.set_device(rank)
torch.manual_seed(0)
model = network = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)).cuda()
network.register_buffer("table", torch.ones(4, device="cuda"))
if "RANK" in os.environ:
    dist.init_process_group("nccl")
    model = nn.parallel.DistributedDataParallel(network)
else:
    network.register_buffer("on_host", torch.ones(4))
optimizer = torch.optim.AdamW(model.parameters())
for step in range(4):
    optimizer.param_groups[0]["lr"] = 0.1 / (step + 3)
    optimizer.zero_grad()
    model((torch.randn(4, 8) + rank).cuda()).square().mean().backward()
    optimizer.step()

memory = {}
for segment in torch.cuda.memory_snapshot():
    for block in (each for each in segment["blocks"] if each["state"] == "active_allocated"):
        data = ctypes.create_string_buffer(size := min(block["size"], 4096))
        address = ctypes.c_void_p(block["address"])
        assert not ctypes.CDLL(None).cudaMemcpy(data, address, ctypes.c_size_t(size), DEVICE_TO_HOST)
        memory[block["address"]] = data.raw
torch.save((memory, {"model": network.state_dict(), "optimizer": optimizer.state_dict()}), f"{rank}.pt")

if disturbance == "replace":
    gc.collect()  # the pickler still holds what it saved
    network.table = network.table + 1
elif disturbance == "offload":
    network.table.untyped_storage().resize_(0)
torch.ones(4, device="cuda").sum().item()
print("saved\n", end="")
if dist.is_initialized():
    dist.destroy_process_group()
