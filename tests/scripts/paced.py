"""DataLoader workers, batch norm and a log file. After each step in $PAUSES it waits for a file `go-STEP`."""

import os
import sys
import time

import torch
import training as t

if t.RANK == 1:
    torch.multiprocessing.set_sharing_strategy("file_system")
t.start()
network = t.network(torch.nn.BatchNorm1d(32))
model = t.parallel(network)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
batches = [t.host_batch() for _ in range(t.STEPS)]
loader = torch.utils.data.DataLoader(batches, batch_size=None, num_workers=1, pin_memory=True)
with open(f"log.{t.RANK}", "w", buffering=1) as log:
    for step, batch in enumerate(loader):
        inputs, targets = (tensor.to(t.DEVICE, non_blocking=True) for tensor in batch)
        loss = torch.nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if t.RANK == 0 and os.environ.get("SAVE"):
            torch.save(
                {"model": network.state_dict(), "optimizer": optimizer.state_dict()}, f"own-{step + 1}.pt"
            )
        print(step, loss.item(), file=log)
        t.report(step, "rank", t.RANK, loss)
        sys.stdout.flush()
        while str(step) in os.environ.get("PAUSES", "").split() and not os.path.exists(f"go-{step}"):
            time.sleep(0.01)
t.finish(model, optimizer)
