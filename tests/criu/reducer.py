"""What torchrun starts: reduces without a pause, and between two steps does what rank 0's input asks for."""

import os
import select
from datetime import timedelta

import torch
import torch.distributed as dist

PATIENCE = timedelta(seconds=60)


def connect():
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return dist.TCPStore(*address, timeout=PATIENCE, wait_for_workers=False)


def step(number, group=None):
    values = torch.arange(20_000) + number
    summed = values * (rank + 1)
    dist.all_reduce(summed, group=group)
    assert torch.equal(summed, values * 3)


dist.init_process_group("gloo", timeout=PATIENCE)
rank, store = dist.get_rank(), connect()
steps, order = 0, torch.zeros(1, dtype=torch.uint8)
while order.item() != ord("q"):
    steps += 1
    step(steps)
    assert store.add(f"steps of {rank}", 1) == steps
    order[0] = os.read(0, 1)[0] if rank == 0 and select.select([0], [], [], 0.002)[0] else 0
    dist.broadcast(order, 0)
    if order.item() == ord("c"):
        print(store.add(f"counts of {rank}", 1), flush=True)
    elif order.item() == ord("n"):
        step(steps, dist.new_group(timeout=PATIENCE))
        print(connect().add(f"counts of {rank}", 1), flush=True)
dist.destroy_process_group()
