"""Prints the device's milliseconds for a long product and a large copy."""

import torch

matrix, data = torch.empty(32768, 32768, device="cuda"), torch.empty(10**9, dtype=torch.uint8, device="cuda")
host = torch.empty(10**9, dtype=torch.uint8, pin_memory=True)
for work in (lambda: matrix @ matrix, lambda: host.copy_(data, non_blocking=True)):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    print(start.elapsed_time(end))
