"""Reads back on a side stream, and waits only for the main stream, as FSDP's offloading does."""

import torch
import training as t

t.start()
main, side = torch.cuda.current_stream(), torch.cuda.Stream()
values = torch.zeros(1 << 21, device=t.DEVICE)
host = torch.zeros(1 << 21).pin_memory()
stale = 0
for turn in range(1, 41):
    values.add_(1)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        host.copy_(values, non_blocking=True)
    main.wait_stream(side)
    main.synchronize()
    stale += host[-1].item() != turn
t.say("stale", stale)
