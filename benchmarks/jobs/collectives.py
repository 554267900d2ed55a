"""Prints the time that it takes to queue each of many small all-reduces, with the device kept busy."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist

_BUSY_SIDE = 16384  # a product of a fifth of a second
_ROUNDS = 7


def main() -> None:
    rank, count, kernels = int(os.environ["LOCAL_RANK"]), int(sys.argv[1]), int(sys.argv[2])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    large, small = torch.empty(_BUSY_SIDE, _BUSY_SIDE, device="cuda"), torch.zeros(1024, device="cuda")
    side, report = torch.Stream("cuda"), dict[str, list[float]]()
    for name, between in (("alone", 0), ("among kernels", kernels)):
        for _ in range(1 + _ROUNDS):
            dist.all_reduce(small)
            torch.cuda.synchronize()
            large @ large
            start = time.perf_counter()
            for _ in range(count):
                for _ in range(between):
                    small.add_(1)
                dist.all_reduce(small)
            side.record_event().synchronize()  # all that came before it has reached the driver
            report.setdefault(name, []).append((time.perf_counter() - start) / count)
    torch.cuda.synchronize()
    if not rank:
        print(json.dumps({name: seconds[1:] for name, seconds in report.items()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
