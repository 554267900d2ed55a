"""Prints how long the bare transports take: GPU to GPU, and GPU to pinned memory."""

import json
import os
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist


def _seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    rank, size, count = int(os.environ.get("LOCAL_RANK", 0)), int(sys.argv[1]), int(sys.argv[2])
    torch.cuda.set_device(rank)
    data = torch.zeros(size, dtype=torch.uint8, device="cuda")
    if distributed := "RANK" in os.environ:
        dist.init_process_group("nccl")
        messages = [
            dist.P2POp(dist.irecv if rank else dist.isend, each, 1 - rank) for each in data.chunk(count)
        ]
    else:
        host = torch.zeros(size, dtype=torch.uint8, pin_memory=True)

    def move() -> object:
        return dist.batch_isend_irecv(messages) if distributed else host.copy_(data)

    times = [_seconds(move) for _ in range(6)]
    if not rank:
        print(json.dumps({"seconds": times[1:]}))
    if distributed:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
